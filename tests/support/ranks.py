"""Runs a function on several ranks. They fork from a server that has imported Megatron once, and never computed."""

import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import torch

from nemo_rl_mg.compat.simulated_gpu import transformer_engine
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.models import runtime

CONTEXT = multiprocessing.get_context("forkserver")
MACHINE = "TESTS_MACHINE"  # tells the server what to import


@functools.cache
def _server(machine):
    """One for each device and layer spec, since a process can be prepared only once."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["tests.support.preload"])
    with patch.dict(os.environ, {MACHINE: " ".join(machine)}):
        server.ensure_running()
    return server


def run_ranks(size, function, *arguments, device="cpu", layer_spec="portable"):
    """Each rank's result. The first exception is raised here. `device` is cpu, simulated or cuda."""
    server = _server((device, layer_spec))
    with tempfile.TemporaryDirectory() as folder:
        job = cloudpickle.dumps((function, arguments))
        processes = [
            CONTEXT.Process(target=_rank, args=(rank, size, Path(folder), job, device, layer_spec))
            for rank in range(size)
        ]
        try:
            with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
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


def _rank(rank, size, folder, job, device, layer_spec):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if device == "simulated":  # multiprocessing has put the parent's sys.path in the place of the server's
        sys.path.insert(0, str(transformer_engine.fetch()))
    try:
        kind = "cpu" if device == "cpu" else "cuda"
        groups.join_world(folder / "store", "tests", rank, size, kind)
        runtime.prepare(kind, layer_spec)
        function, arguments = cloudpickle.loads(job)
        result = function(*arguments)
        torch.distributed.barrier()
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc(chain=False)}")
        result = error
    (folder / str(rank)).write_bytes(cloudpickle.dumps(result))
    os._exit(0)
