"""The initial weights, which the KL term measures from."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from nemo_rl_mg.policy.host_copy import HostCopy
from nemo_rl_mg.policy.optimizer import Optimizer


class Reference:
    """They wait on the host, and change places with the policy's for their pass: a device never holds both."""

    def __init__(self, optimizer: Optimizer, changing_buffers: list[Tensor]) -> None:
        self._parameters = optimizer.weights(trained=True) + changing_buffers
        self._waiting = HostCopy()
        self.take_current_weights()

    def take_current_weights(self) -> None:
        self._waiting.save(self._parameters)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._waiting.swap(self._parameters)
        try:
            yield
        finally:
            self._waiting.swap(self._parameters)
