"""Runs a function on several ranks. They fork from a server that has imported Megatron once, and never computed."""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


def run_ranks(size, function, *arguments):
    """Each rank's result. The first exception is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        job = cloudpickle.dumps((function, arguments))
        processes = [CONTEXT.Process(target=_rank, args=(rank, size, Path(folder), job)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            results, pending = {}, {process.sentinel: rank for rank, process in enumerate(processes)}
            while pending:
                ended = wait(list(pending), timeout=300)
                assert ended, f"ranks {list(pending.values())} hang"
                for rank in map(pending.pop, ended):
                    results[rank] = cloudpickle.loads(Path(folder, str(rank)).read_bytes())
                    if isinstance(results[rank], BaseException):
                        raise results[rank]
            return [results[rank] for rank in range(size)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, size, folder, job):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        function, arguments = cloudpickle.loads(job)
        result = function(*arguments)
        torch.distributed.barrier()
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc(chain=False)}")
        result = error
    (folder / str(rank)).write_bytes(cloudpickle.dumps(result))
    os._exit(0)
