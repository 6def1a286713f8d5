"""One rank of a generator's replica. It knows nothing of Ray."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe, Sampling
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.protocol import Completion, Engine, Request
from nemo_rl_mg.inference.vllm_process import prepare_process
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.folder import trained_shapes
from nemo_rl_mg.models.layer_outputs import hugging_face_layers, recording
from nemo_rl_mg.processes import importing
from nemo_rl_mg.weight_sync.transport import Link, Parcel, Receiver, one_thread


def start_worker(
    recipe: ResolvedRecipe, stop_ids: set[int], address: groups.Address, world: str, rank: int
) -> "GeneratorWorker":
    engine_class(recipe)
    groups.join_world(address, world, rank, recipe.generation.replica_devices, recipe.cluster.device)
    return GeneratorWorker(recipe, stop_ids)


@importing()
def engine_class(recipe: ResolvedRecipe) -> Any:
    if recipe.generation.backend == "transformers":
        from nemo_rl_mg.inference.transformers_engine import TransformersEngine

        return TransformersEngine
    prepare_process(recipe)
    from nemo_rl_mg.inference.vllm_engine import VllmEngine

    return VllmEngine


class GeneratorWorker:
    def __init__(self, recipe: ResolvedRecipe, stop_ids: set[int]) -> None:
        folder, self._device = hub.fetch(recipe.model.name), torch.device(recipe.cluster.device)
        self.engine: Engine = engine_class(recipe)(recipe, folder, stop_ids)
        self._shapes = trained_shapes(folder, self.engine.config)
        self._answers = torch.distributed.get_rank() % recipe.generation.tensor_parallel == 0
        self._version: int | None = None
        self._last_version = 0
        self._earlier: dict[int, list[int]] = {}  # for each request, the versions of its tokens before the last sync

    def advance(self, requests: list[Request], steps: int) -> list[Completion]:
        """A count of steps, and not a time, so that all ranks stop together. Without whole weights, it takes none."""
        self.engine.add(requests)
        ended: list[Completion] = []
        while steps and self._version is not None and self.engine.has_work():
            ended += map(self._with_versions, self.engine.step())
            steps -= 1
        return ended if self._answers else []

    def layer_outputs(self, prompt: np.ndarray) -> dict[int, Tensor]:
        """The residual stream [tokens, H] after the embedding and each layer. No other request may be under way."""
        request = Request(0, prompt, 1, Sampling(top_k=1), seed=0, is_trained=False)
        with recording(hugging_face_layers(self.engine.model)) as outputs:
            self.advance([request], steps=len(prompt))
        return {number: stream[: len(prompt)] for number, stream in outputs.items()}

    def ping(self) -> None: ...

    def connect(self, link: Link | None, rank: int) -> None:
        self._receiver = Receiver(self._device, link, rank)

    def begin_load(self) -> None:
        for id_, tokens in self.engine.begin_load().items():
            earlier = self._earlier.setdefault(id_, [])
            earlier += [self._last_version] * (tokens - len(earlier))
        self._version, self._missing = None, dict(self._shapes)

    def load(self, parcel: Parcel) -> None:
        for name, _, shape, _ in parcel.contents:
            if self._missing.pop(name, None) != shape:
                raise RunError(f"The engine was sent {name} as {list(shape)}: twice, misshapen, or not of this model.")
        with one_thread():
            self.engine.load(self._receiver.receive(parcel))

    def end_load(self, version: int) -> None:
        self.engine.load(self._receiver.receive(None))
        if self._missing:
            raise RunError(f"The engine was not sent {min(self._missing)}.")
        self.engine.end_load()
        self._version = self._last_version = version

    def sleep(self) -> None:
        self._version = None
        self.engine.sleep()

    def wake(self, part: str) -> None:
        self.engine.wake(part)

    def _with_versions(self, completion: Completion) -> Completion:
        versions, earlier = np.full(len(completion.ids), self._version, np.int32), self._earlier.pop(completion.id, [])
        versions[: len(earlier)] = earlier
        return replace(completion, versions=versions)
