"""Hands the weights, and the devices where they are shared, between the trainer and the generator."""

from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from nemo_rl_mg.inference.generator import Generator
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.trainer.stopwatch import Stopwatch


class Engines:
    """Engines get the policy's weights whenever they are about to generate, so they can't be stale by mistake."""

    def __init__(self, policy: Policy, generator: Generator, stopwatch: Stopwatch) -> None:
        self._policy, self._generator, self._stopwatch = policy, generator, stopwatch
        self._shares = not policy.recipe.generation.dedicated_devices
        self.restarts = 0

    def run[T](self, version: int, work: Coroutine[Any, Any, T], interrupt: Callable[[], None] | None) -> T:
        """Do work that generates, with the weights of this version. It survives the death of a generator.

        `interrupt` is called while it waits, and may raise.
        """
        result = None
        try:
            while not (result and result.done()):
                with self.generating(version):
                    result = result or self._generator.submit(work)
                    while not futures.wait([result], 0.2).done and not any(r.failure for r in self._generator.replicas):
                        if interrupt:
                            interrupt()
            return result.result()
        finally:
            if result is None:
                work.close()

    @contextmanager
    def generating(self, version: int) -> Iterator[None]:
        policy, generator = self._policy, self._generator
        with ExitStack() as exits:
            exits.enter_context(policy.offloaded("optimizer"))
            with generator.paused(), self._stopwatch("weight_sync"):
                making_room = partial(policy.offloaded, "weights")
                self.restarts += generator.replace_dead(self._may_restart(), self._shares, making_room)
                if self._shares:
                    generator.workers.call("wake", "weights")
                if generator.version != version:
                    generator.load_from(policy.workers, version)
                if self._shares:
                    exits.enter_context(policy.offloaded("weights"))
                    exits.callback(generator.sleep)
                    generator.workers.call("wake", "kv_cache")
            yield

    def _may_restart(self) -> bool:
        return self.restarts < self._policy.recipe.cluster.max_restarts
