"""The store at which ranks meet."""

import socket

import pytest
import torch.distributed as dist

from nemo_rl_mg.distributed import groups


def test_no_one_can_take_the_port_between_its_choice_and_its_use(monkeypatch):
    start_store = dist.TCPStore
    tried = []

    def start_after_a_rival(host, port, **options):
        with pytest.raises(OSError, match="in use"):
            socket.create_server((host, port))
        tried.append(port)
        return start_store(host, port, **options)

    monkeypatch.setattr(dist, "TCPStore", start_after_a_rival)
    host, port = groups.open_store("127.0.0.1")
    assert tried == [port]

    start_store(host, port).set("greeting", "hello")
    assert start_store(host, port).get("greeting") == b"hello"
