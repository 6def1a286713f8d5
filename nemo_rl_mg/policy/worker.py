"""One rank of a policy, a critic or a teacher. It needs `torch.distributed`, and knows nothing of Ray."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels import Scores
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.folder import write_folder
from nemo_rl_mg.models.layer_outputs import recording
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.models.peft_folder import write_adapter
from nemo_rl_mg.policy import checkpoint
from nemo_rl_mg.policy.forward import Finish, run_schedule
from nemo_rl_mg.policy.microbatch import Microbatch, lay_out
from nemo_rl_mg.policy.offload import Offload
from nemo_rl_mg.policy.optimizer import Optimizer
from nemo_rl_mg.policy.reference import Reference
from nemo_rl_mg.policy.routers import Routers, own_tokens
from nemo_rl_mg.policy.sharded import ShardedOptimizer
from nemo_rl_mg.policy.sharing import Sharing
from nemo_rl_mg.policy.work import Work
from nemo_rl_mg.progress import mark_progress


class PolicyWorker:
    """Each method takes the micro-batches of this rank's data-parallel shard. One rank of the shard answers."""

    def __init__(self, recipe: ResolvedRecipe, role: Role = "policy") -> None:
        self.recipe, self.device = recipe, torch.device(recipe.cluster.device)
        self._exits = ExitStack()
        self._exits.enter_context(runtime.parallel_state(recipe.parallel, recipe.train.seed))
        self.model = Model(recipe)
        self.model.import_weights()
        self.model.set_trainable_parameters(role)
        self.routers = Routers(self.model, self.device)
        if recipe.train.share_prompts:
            Sharing(self.model.chunks)
        self.work = Work(self.model, self.device)
        kind = ShardedOptimizer if recipe.parallel.fully_sharded else Optimizer
        self.optimizer = kind(self.model, recipe, self.device)
        self._as_reference: Callable[[], AbstractContextManager[None]] | None = None
        if self.model.adapters:
            self._as_reference = self.model.adapters.switched_off
        elif recipe.algorithm.kl_coef:
            self._as_reference = Reference(self.optimizer).swapped_in
        self._offload, self._saver = Offload(self.optimizer, self.device), checkpoint.Saver(self.optimizer)

    def close(self) -> None:
        self._exits.close()

    def shard(self) -> tuple[int, bool]:
        """This rank's data-parallel shard, and whether it is the one that answers for it."""
        answers = parallel_state.is_pipeline_last_stage() and parallel_state.get_tensor_and_context_parallel_rank() == 0
        return parallel_state.get_data_parallel_rank(), answers

    @torch.no_grad()
    def scores(self, batches: list[Batch], reference: bool, scoring: dict[str, Any]) -> Scores | None:
        assert self._as_reference or not reference
        self.optimizer.finish_parameter_sync()
        with self._as_reference() if self._as_reference and reference else nullcontext():
            first, *others = self._run(self._lay_out(batches), _hand_back, scoring) or [None]
            self.optimizer.finish_parameter_sync()
        return first.map(lambda *parts: torch.cat(parts).cpu(), *others) if first and self.shard()[1] else None

    def update(
        self, batches: list[Batch], loss: Callable[..., Any], scoring: dict[str, Any], steps: bool = True
    ) -> dict[str, Any]:
        """Returns the metrics of the whole update, and this shard's `sums` over its tokens."""
        with torch.set_grad_enabled(steps):
            sums = self.backward(batches, loss, scoring)
        if not steps:
            self.optimizer.finish_parameter_sync()
        stepped = self.optimizer.step() if steps else {}
        return stepped | self.routers.metrics() | {"sums": sums if self.shard()[1] else {}}

    @torch.no_grad()
    def layer_outputs(self, batches: list[Batch]) -> dict[int, tuple[Tensor, Tensor]]:
        """For one sequence, after each layer of this rank: its tokens' positions, and their residual stream."""
        layers: dict[int, Any] = {}
        for chunk in self.model.chunks:
            layers |= {0: chunk.embedding} if chunk.pre_process else {}
            layers |= {layer.layer_number: layer for layer in chunk.decoder.layers}
        microbatches = self._lay_out(batches)
        self.optimizer.finish_parameter_sync()
        with recording(layers) as outputs:
            self._run(microbatches, _hand_back, {})
        self.optimizer.finish_parameter_sync()
        if not len(batches[0]):
            return {}
        positions = own_tokens(microbatches[0].positions.T).cpu()
        return {number: (positions, stream) for number, stream in outputs.items()}

    def peak_flops(self) -> float | None:
        return self.work.peak_flops

    def start_profile(self) -> None:
        self._profile = torch.profiler.profile(record_shapes=True)
        self._profile.start()

    def finish_profile(self, folder: Path) -> None:
        self._profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(folder / f"rank_{torch.distributed.get_rank()}.json"))

    def backward(self, batches: list[Batch], loss: Callable[..., Any], scoring: dict[str, Any]) -> dict[str, float]:
        def finish(scores: Scores, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            if not len(scores.logprobs):
                return scores.logprobs.sum(), {}
            result = loss(scores, batch)
            values, metrics = result if isinstance(result, tuple) else (result, {})
            for name, value in {"loss": values, **metrics}.items():
                if value.shape != scores.logprobs.shape:
                    raise InputError(
                        f"A loss must give its {name} for each response token, not in the shape {list(value.shape)}."
                    )
            total = (values * batch["loss_weights"]).sum()
            return total, {"loss": total.detach()} | {
                name: value.detach().double().sum() for name, value in metrics.items()
            }

        microbatches, aux_loss_coef = self._lay_out(batches), self.recipe.model.router_aux_loss_coef
        if aux_loss_coef and self.routers.experts:
            with torch.no_grad():
                self._run(microbatches, _hand_back, {})
        self.optimizer.zero_gradients()
        sums: Any = Counter(self.work.count(microbatches))
        for metrics in self._run(microbatches, finish, scoring, aux_loss_coef):
            sums.update(metrics)
        return {name: float(value) for name, value in sums.items()}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        self.optimizer.finish_parameter_sync()
        for name, tensor in self.model.export_weights(self.optimizer.read):
            mark_progress()
            yield name, tensor

    def offload(self, *parts: str) -> None:
        """Keep these on the host, of "weights" and "optimizer", and the other on the device."""
        self.optimizer.finish_parameter_sync()
        self._offload.hold(parts)

    def export(self, folder: Path) -> None:
        weights = self.weights()
        if torch.distributed.get_rank() == 0:
            write_folder(folder, weights, self.model.folder, self.recipe.model.dtype)
        for _ in weights:
            pass

    def export_adapter(self, folder: Path) -> None:
        assert self.model.adapters
        self.optimizer.finish_parameter_sync()
        if factors := self.model.adapters.factors(self.model.export_weights):
            write_adapter(folder, factors, self.recipe.model)

    def start_save(self, folder: Path) -> None:
        self.optimizer.finish_parameter_sync()
        self._saver.start(folder)

    def finish_save(self, wait: bool = True) -> None:
        self._saver.finish(wait)

    def load(self, folder: Path) -> None:
        self.optimizer.finish_parameter_sync()
        checkpoint.load(folder, self.optimizer)

    def _lay_out(self, batches: list[Batch]) -> list[Microbatch]:
        return [
            lay_out(batch, self.recipe, parallel_state.get_context_parallel_rank(), self.device) for batch in batches
        ]

    def _run(
        self, microbatches: list[Microbatch], finish: Finish, scoring: dict[str, Any], aux_loss_coef: float = 0
    ) -> list[Any]:
        sampling = self.recipe.generation.model_dump(include={"temperature", "top_k", "top_p"})
        options = (
            sampling | {"vocab_size": self.model.shape.vocab_size, "float32": self.recipe.model.float32_head} | scoring
        )
        self.routers.reset(aux_loss_coef)
        return run_schedule(self.optimizer.chunks, self.routers, microbatches, finish, options)


def _hand_back(scores: Scores, batch: Batch) -> tuple[Tensor, Scores]:
    return scores.logprobs.new_zeros(()), scores
