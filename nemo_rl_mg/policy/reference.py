"""The initial weights, which the KL term measures from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_rl_mg.policy.optimizer import Optimizer


class Reference:
    """They wait on the host, and change places with the policy's for their pass: a device never holds both."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._parameters = optimizer.weights(trained=True)
        self._waiting = [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for index, parameter in enumerate(self._parameters):
            leaving = parameter.to("cpu", copy=True)
            parameter.copy_(self._waiting[index])
            self._waiting[index] = leaving
