"""The driver's side of a sync, and the order in which colocated engines and the trainer take turns on the devices."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.workers import share
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.pool import EnginePool, start_engines
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.weight_sync.connection import Connection, SharedPlan
from nemo_rl_mg.weight_sync.planning import plan_sync, synced_tensors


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
        self.sent_bytes = 0  # from device to device, in the last transfer
        self._plan: SharedPlan | None = None
        self._connection: Connection | None = None
        self._version: int | None = None  # that the engines hold, if they hold one whole
        self._policy_changes: int | None = None  # the policy's count of them, when the engines last began to run

    def send_weights(self, version: int) -> None:
        """Leaves the engines running on the policy's weights. Each token that they sample will record `version`."""
        self._policy_changes = None
        self.engines.pause()
        while not self._try_to_send(version):
            if self._is_colocated:
                self.engines.sleep()  # as they were at the start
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

    def _try_to_send(self, version: int) -> bool:
        """False if an engine has died meanwhile."""
        self._replace_dead_engines()
        try:
            if self._is_colocated:
                self._policy.keep_on_host("optimizer")  # which makes room for a second copy of the weights
                self.engines.wake_weights()
            if version != self._version:
                self._transfer(version)
            if self._is_colocated:
                self._policy.keep_on_host("optimizer", "weights")  # which makes room for the cache
                self.engines.wake_kv_cache()
        except RunError:
            self._disconnect()  # first, since the other ranks may be waiting for the one that failed
            if not self.engines.find_dead():
                raise
            return False
        return True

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
        self._disconnect()  # a process group can't take a new member
        if self._is_colocated:
            self._policy.keep_on_host("optimizer", "weights")  # vLLM starts only if its whole share of a device is free
        self.engines.restart(dead)
        if self._is_colocated:
            for replica in dead:
                replica.workers.call(lambda worker: worker.sleep())  # like the others

    def _transfer(self, version: int) -> None:
        self._version = None
        if self._plan is None:
            self._plan = self._make_plan()
        if self._connection is None:
            self._connection = Connection(self._policy.recipe, self._policy.cluster.store)
            self._connection.open(self._policy.workers, self.engines.workers, self._plan)
        self.sent_bytes = self._connection.sync(version)
        self._version = version

    def _make_plan(self) -> SharedPlan:
        """It holds for the whole run. All replicas are alike, so only the first is asked."""
        holdings = self._policy.workers.call(lambda worker: worker.held_weights().holdings())
        tensors = synced_tensors(self._policy.recipe, holdings)
        replica = self.engines.replicas[0].workers
        asked = [share(tensors)] * len(replica)
        needs = wait(replica.submit_each(lambda worker, tensors: worker.engine.weights.needs(tensors), asked))
        return SharedPlan(plan_sync(self._policy.recipe, holdings, tensors, needs))

    def _disconnect(self) -> None:
        self._version = None
        if self._connection is not None:
            self._connection.cancel()
        self._connection = None
