"""An engine on `transformers`, which needs no compiler."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference import linear
from nemo_rl_mg.inference.decode_batch import DecodeBatch, Row
from nemo_rl_mg.inference.prompt_cache import ATTENTION
from nemo_rl_mg.inference.protocol import Completion, Request

MOST_ROWS = 256
MOST_PROMPT_TOKENS = 16384  # in one prefill


class TransformersEngine:
    def __init__(self, recipe: ResolvedRecipe, folder: Path, stop_ids: set[int]) -> None:
        dtype = getattr(torch, recipe.model.dtype)
        with without_gpu_kernels():
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=ATTENTION)
        self.model = model.to(recipe.cluster.device).requires_grad_(False)
        lift_time_step_clamp(self.model)
        linear.use_for_decoding(self.model)
        self.config = self.model.config
        self._options = stop_ids, bool(recipe.generation.replay_kept_set), recipe.model.float32_head
        self._waiting: list[Row] = []
        self._batches: list[DecodeBatch] = []

    def add(self, requests: list[Request]) -> None:
        self._waiting += map(Row, requests)

    def has_work(self) -> bool:
        return bool(self._waiting or self._batches)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if self._waiting and sum(len(batch.rows) for batch in self._batches) <= MOST_ROWS // 2:
            self._batches.append(DecodeBatch(self.model, self._admit(), *self._options))
        ended = [completion for batch in self._batches for completion in batch.step()]
        self._batches = [batch for batch in self._batches if batch.rows]
        return ended

    def begin_load(self) -> dict[int, int]:
        self._waiting, self._batches = [row for batch in self._batches for row in batch.rows] + self._waiting, []
        self._tensors = self.model.state_dict()
        self._unloaded = {tensor.data_ptr(): name for name, tensor in self._tensors.items()}
        return {row.request.id: len(row.ids) for row in self._waiting}

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            whole, part = self._place_of(name)
            part.copy_(tensor)
            self._unloaded.pop(whole.data_ptr(), None)

    def end_load(self) -> None:
        if self._unloaded:
            raise RunError(f"The engine's {min(self._unloaded.values())} was not loaded.")

    def sleep(self) -> None:
        """It holds no cache between requests, and its weights stay."""

    def wake(self, part: str) -> None:
        """It never slept."""

    def _admit(self) -> list[Row]:
        def kind(row: Row) -> object:
            return row.request.sampling, row.request.is_trained

        prompts, longest, count = set(), 0, 0
        for row in self._waiting[:MOST_ROWS]:
            prompts.add(row.context.tobytes())
            longest = max(longest, len(row.context))
            if count and (kind(row) != kind(self._waiting[0]) or len(prompts) * longest > MOST_PROMPT_TOKENS):
                break
            count += 1
        admitted, self._waiting = self._waiting[:count], self._waiting[count:]
        return admitted

    def _place_of(self, stored: str) -> tuple[Tensor, Tensor]:
        """The model's tensor, and the part of it that a checkpoint stores under this name. Experts are stacked here."""
        name = stored if stored in self._tensors else re.sub(r"^backbone\.", "model.", stored)
        if name in self._tensors:
            return self._tensors[name], self._tensors[name]
        if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            stem, index, kind = expert[1], int(expert[2]), expert[3]
            if (stack := self._tensors.get(f"{stem}.{kind}_proj")) is not None:
                return stack, stack[index]
            if (stack := self._tensors.get(f"{stem}.gate_up_proj")) is not None:
                return stack, stack[index].chunk(2)[kind == "up"]
        raise RunError(f"The engine has no place for {stored}.")
