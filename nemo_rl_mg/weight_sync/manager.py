"""The driver's side of a sync, and the order in which colocated engines and the trainer take turns on the devices."""

import secrets
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import Call, wait
from nemo_rl_mg.distributed.workers import WorkerGroup
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.pool import EnginePool, start_engines
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.weight_sync.buckets import BucketMetadata, WeightSyncGroup
from nemo_rl_mg.weight_sync.receiver import Receiver
from nemo_rl_mg.weight_sync.sender import Sender


def wait_until_ready(engines: EnginePool, recipe: ResolvedRecipe) -> None:
    """Until new engines have started and, if colocated, have left their devices to the trainer."""
    engines.wait_until_started()
    if recipe.generation.is_colocated:
        engines.sleep()


@contextmanager
def engines_beside(policy: Policy, stop_ids: set[int]) -> Iterator["WeightSyncManager"]:
    """Start engines for a policy that is already there."""
    with ExitStack() as exits:
        with policy.offloaded("optimizer", "weights"):  # vLLM starts only if its whole share of a device is free
            engines = exits.enter_context(start_engines(policy.cluster, stop_ids))
            wait_until_ready(engines, policy.recipe)
        yield WeightSyncManager(policy, engines)


class WeightSyncManager:
    """Call `send_weights`, and then `generate`. It takes engines as `wait_until_ready` leaves them.

    Colocated, and with `generation.offload`, a device never holds more than this:

        training       the policy's weights and optimizer
        send_weights   the policy's weights, and the engine's
        generate       the engine's weights and KV cache
    """

    def __init__(self, policy: Policy, engines: EnginePool) -> None:
        self.engines = engines
        self._policy = policy
        self._is_colocated = policy.recipe.generation.is_colocated
        self._ends: tuple[WorkerGroup[Sender], WorkerGroup[Receiver]] | None = None
        self._version: int | None = None  # that the engines hold, if they hold one whole
        self._policy_changes: int | None = None  # the policy's count of them, when the engines last began to run

    def send_weights(self, version: int) -> None:
        """Leaves the engines running on the policy's weights. Each token that they sample will record `version`."""
        self._policy_changes = None
        self.engines.pause()
        self._replace_dead_engines()
        if self._is_colocated:
            self._policy.keep_on_host("optimizer")  # which makes room for a second copy of the weights
            self.engines.wake_weights()
        if version != self._version:
            self._transfer(version)
        if self._is_colocated:
            self._policy.keep_on_host("optimizer", "weights")  # which makes room for the cache
            self.engines.wake_kv_cache()
        self.engines.resume()
        self._policy_changes = self._policy.changes

    def generate[Result](
        self, work: Coroutine[Any, Any, Result], interrupt: Callable[[], None] | None = None
    ) -> Result:
        """Wait for a coroutine that makes requests, and then give shared devices back to the trainer.

        It survives the death of an engine. `interrupt` is called often, and may raise. Dedicated engines go on with
        whatever requests are left.
        """
        if self._policy_changes != self._policy.changes:
            work.close()
            raise RunError("The engines were asked to generate without the policy's newest weights.")
        try:
            return self.engines.run(work, self._recover, interrupt)
        finally:
            if self._policy_changes is not None:  # or else a sync has failed midway, and workers may be stuck in it
                self._return_devices()

    def _recover(self) -> None:
        version = self._version
        assert version is not None
        self._return_devices()
        self.send_weights(version)

    def _return_devices(self) -> None:
        if not self._is_colocated:
            return
        self._version = None  # sleep loses the weights
        self._policy_changes = None
        self.engines.pause()
        self.engines.sleep()
        self._policy.keep_on_host()  # nothing

    def _replace_dead_engines(self) -> None:
        dead = self.engines.find_dead()
        if not dead:
            return
        self._version = None
        self._ends = None  # a process group can't take a new member
        if self._is_colocated:
            self._policy.keep_on_host("optimizer", "weights")  # vLLM starts only if its whole share of a device is free
        self.engines.restart(dead)
        if self._is_colocated:
            for replica in dead:
                replica.workers.call(lambda worker: worker.sleep())  # like the others

    def _transfer(self, version: int) -> None:
        """The trainer fills each bucket while the engines read the one before.

        Both must end before the next round, in which the trainer reuses the memory that the engines have just read.
        """
        self._version = None
        senders, receivers = self._ends or self._connect()
        senders.call(lambda sender: sender.begin())
        receiving = receivers.submit(lambda receiver: receiver.begin())
        while True:
            sending = senders.submit(lambda sender: sender.send_next())
            wait([*sending, *receiving])
            buckets = [call.result() for call in sending]
            if buckets[0] is None:
                break
            receiving = self._deliver([bucket for bucket in buckets if bucket], receivers)
        receivers.call(lambda receiver: receiver.finish(version))
        senders.call(lambda sender: sender.finish())
        self._version = version

    def _deliver(self, buckets: list[BucketMetadata], receivers: WorkerGroup[Receiver]) -> list[Call[None]]:
        """`buckets` has each trainer rank's. Colocated, engine rank r is on the device of trainer rank r."""
        if not self._is_colocated:
            return _receive(receivers, buckets[0])
        return [call for rank, bucket in enumerate(buckets) for call in _receive(receivers.rank(rank), bucket)]

    def _connect(self) -> tuple[WorkerGroup[Sender], WorkerGroup[Receiver]]:
        recipe = self._policy.recipe
        bucket_bytes = int(recipe.generation.bucket_mib * 2**20)
        engine_ranks = self.engines.workers
        group = None
        if not self._is_colocated:
            group = WeightSyncGroup(self._policy.cluster.store, secrets.token_hex(), size=1 + len(engine_ranks))
        senders = self._policy.workers.attach(
            "sender", lambda worker, rank: Sender(worker.weights, worker.device, bucket_bytes, group, rank)
        )
        receivers = engine_ranks.attach("receiver", lambda worker, rank: Receiver(worker, recipe, group, rank))
        wait([*senders.starting, *receivers.starting])  # together, since each waits in the group for the others
        self._ends = senders, receivers
        return self._ends


def _receive(receivers: WorkerGroup[Receiver], bucket: BucketMetadata) -> list[Call[None]]:
    return receivers.submit(lambda receiver: receiver.receive(bucket))
