"""Process groups. This is the one place that chooses between NCCL and gloo."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

Address = tuple[str, int] | Path

_servers: list[dist.TCPStore] = []


def open_store(host: str) -> Address:
    """Serve the store at which ranks meet, for as long as this process lives. The port is never let go, nor guessed."""
    listener = socket.create_server((host, 0), backlog=4096)
    port = listener.getsockname()[1]
    _servers.append(
        dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
    return host, port


def select_device(device: str) -> None:
    """Make this process's own GPU the current one. It sees all of its node's, which peer transfers need."""
    if device == "cuda":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))


def join_world(address: Address, name: str, rank: int, size: int, device: str) -> None:
    select_device(device)
    store = connect_to_store(address, name)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=rank, world_size=size)


def standalone_group(store: dist.Store, rank: int, size: int, device: str) -> Any:
    """A group whose members may belong to different worlds."""
    kind: Any = dist.ProcessGroupNCCL if device == "cuda" else dist.ProcessGroupGloo
    return kind(store, rank, size)


@contextmanager
def world_of_one() -> Iterator[None]:
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def connect_to_store(address: Address, name: str) -> dist.Store:
    return dist.PrefixStore(
        name, dist.FileStore(str(address)) if isinstance(address, Path) else dist.TCPStore(*address)
    )
