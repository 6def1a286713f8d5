"""One rank of an engine, and the loop in which it drives itself. It knows nothing of Ray."""

import queue
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.protocol import Engine
from nemo_rl_mg.inference.requests import LARGE_FIELDS, Completion, Completions, Orders, Request
from nemo_rl_mg.models.layer_outputs import hugging_face_layers, recording
from nemo_rl_mg.progress import mark_progress

IDLE_SECONDS = 1  # an idle loop goes round this often, so that neither its peers nor its heartbeat time out


class EngineWorker:
    """`receive`, `take_completions` and `take_held_back` run on side threads, and never touch the engine.

    `peers` is a gloo group of the replica's ranks, if it has several. Of those that share a `dp_rank`, all sample the
    same tokens, and one `reports` them.
    """

    def __init__(
        self, engine: Engine, dp_rank: int = 0, reports: bool = True, peers: dist.ProcessGroup | None = None
    ) -> None:
        self.engine = engine
        self._dp_rank = dp_rank
        self._reports = reports
        self._peers = peers
        self._inbox: queue.SimpleQueue[Orders] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[Completion]] = queue.SimpleQueue()
        self._held_back: list[np.ndarray] = []
        self._has_whole_weights = False
        self._version = 0  # of the last weights that were whole
        self._earlier_versions: dict[int, list[int]] = {}  # for each request, of its tokens from before the last sync

    def receive(self, orders: Orders) -> None:
        """Only on the replica's first rank."""
        self._inbox.put(orders)

    def take_completions(self) -> Completions:
        """Waits until there are some. Their large fields are kept for `take_held_back`."""
        completions = self._outbox.get()
        while not self._outbox.empty():
            completions += self._outbox.get()

        held_back = []
        for index, completion in enumerate(completions):
            held_back += [(index, name) for name in LARGE_FIELDS if getattr(completion, name) is not None]
        self._held_back = [getattr(completions[index], name) for index, name in held_back]
        return Completions([replace(one, kept_ids=None, routes=None) for one in completions], held_back)

    def take_held_back(self) -> list[np.ndarray]:
        """The arrays that the last message left out, in its order."""
        arrays, self._held_back = self._held_back, []
        return arrays

    def run_until_paused(self) -> None:
        """Requests that are under way at a pause stay in the engine, and go on at the next call."""
        is_idle = False
        while True:
            mark_progress()
            orders = self._next_orders(is_idle)
            self.engine.add([request for dp_rank, request in orders.requests if dp_rank == self._dp_rank])
            self._cancel(orders.cancelled)
            if orders.pause:
                return
            is_idle = not self.engine.has_work()
            if not is_idle:
                completions = self.step()
                if completions and self._reports:
                    self._outbox.put(completions)

    def step(self) -> list[Completion]:
        if not self._has_whole_weights:
            raise RunError("The engine was asked to generate before all of its weights had arrived.")
        return [self._with_versions(completion) for completion in self.engine.step()]

    def begin_load(self) -> None:
        self._has_whole_weights = False
        for request_id, tokens in self.engine.begin_load().items():
            versions = self._earlier_versions.setdefault(request_id, [])
            versions += [self._version] * (tokens - len(versions))

    def set_version(self, version: int) -> None:
        """Once the engine holds all of that version's weights."""
        self._version = version
        self._has_whole_weights = True

    def sleep(self) -> None:
        self._has_whole_weights = False
        self.engine.sleep()

    def layer_outputs(self, prompt: np.ndarray) -> dict[int, Tensor]:
        """The residual stream [tokens, H] after the embedding and each layer. No other request may be under way."""
        self.engine.add([Request(0, prompt, 1, Sampling(top_k=1), seed=0, is_trained=False)])
        with recording(hugging_face_layers(self.engine.model)) as outputs:
            while self.engine.has_work():
                self.step()
        return {number: stream[: len(prompt)] for number, stream in outputs.items()}

    def _next_orders(self, is_idle: bool) -> Orders:
        """Every rank must act on the same orders at the same step, so the first reads them and tells the others."""
        if self._peers is None:
            return self._read_inbox(is_idle)
        orders = self._read_inbox(is_idle) if self._peers.rank() == 0 else Orders()
        # Most steps have none, and a flag is quicker to send than an object.
        has_orders = torch.tensor([not orders.is_empty()], dtype=torch.uint8, device="cpu")
        dist.broadcast(has_orders, group=self._peers, group_src=0)
        message = [orders]
        if has_orders.item():
            dist.broadcast_object_list(message, group=self._peers, group_src=0)
        return message[0]

    def _read_inbox(self, is_idle: bool) -> Orders:
        try:
            orders = self._inbox.get(block=is_idle, timeout=IDLE_SECONDS)
        except queue.Empty:
            return Orders()
        while not self._inbox.empty():
            orders.extend(self._inbox.get())
        return orders

    def _cancel(self, ids: list[int]) -> None:
        if ids:
            self.engine.cancel(ids)
        for request_id in ids:
            self._earlier_versions.pop(request_id, None)

    def _with_versions(self, completion: Completion) -> Completion:
        versions = np.full(len(completion.ids), self._version, np.int32)
        earlier = self._earlier_versions.pop(completion.id, [])
        versions[: len(earlier)] = earlier
        return replace(completion, versions=versions)
