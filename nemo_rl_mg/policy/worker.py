"""One rank of a policy, a critic or a teacher. It needs `torch.distributed`, and knows nothing of Ray."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.exporting import write_folder
from nemo_rl_mg.models.held_weights import HeldWeights
from nemo_rl_mg.models.layer_outputs import recording
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.models.peft_folder import write_adapter
from nemo_rl_mg.policy import checkpoint
from nemo_rl_mg.policy.flops import FlopsCounter, peak_flops
from nemo_rl_mg.policy.forward import LossFunction, Output, run_schedule
from nemo_rl_mg.policy.messages import CriticLoss, LayerOutput, Loss, Part, ScoringOptions, Shard, UpdateResult
from nemo_rl_mg.policy.microbatch import Microbatch, lay_out
from nemo_rl_mg.policy.mtp_loss import MtpLoss
from nemo_rl_mg.policy.offload import Offload
from nemo_rl_mg.policy.optimizer import Optimizer
from nemo_rl_mg.policy.reference import Reference
from nemo_rl_mg.policy.routers import Routers, own_tokens
from nemo_rl_mg.policy.sharded import ShardedOptimizer
from nemo_rl_mg.policy.sharing import install_prefix_sharing
from nemo_rl_mg.scores import CriticValues, Scores


class PolicyWorker:
    """`batches` are always the micro-batches of this rank's data-parallel shard, of which one rank returns results.

    Whatever reads or replaces the weights must first call `optimizer.finish_parameter_sync`. A forward pass with no
    step after it calls that again at its end, so that FSDP lets go of the weights that it gathered.
    """

    def __init__(self, recipe: ResolvedRecipe, role: Role = "policy") -> None:
        self.recipe = recipe
        self.device = torch.device(recipe.cluster.device)
        self._exits = ExitStack()
        self._exits.enter_context(runtime.parallel_state(recipe.parallel, recipe.train.seed))

        self.model = Model(recipe)
        if not self.model.is_hollow:  # or `ShardedOptimizer` imports it, once it is sharded
            self.model.import_weights()
        self.model.set_trainable_parameters(role)
        self.routers = Routers(self.model, self.device)
        if recipe.train.share_prompts:
            install_prefix_sharing(self.model.chunks)
        self._mtp_loss = None
        if recipe.model.train_mtp:
            self._mtp_loss = MtpLoss(self.model, recipe.generation.temperature, self.device)
        self._flops = FlopsCounter(self.model)

        optimizer_class = ShardedOptimizer if recipe.parallel.fully_sharded else Optimizer
        self.optimizer = optimizer_class(self.model, recipe, self.device)
        # With LoRA, the reference is the model without its adapters, and needs no copy.
        self._reference: Reference | None = None
        if recipe.algorithm.kl_coef and not self.model.adapters:
            self._reference = Reference(
                self.optimizer, self.routers.biases() if recipe.model.router_bias_update_rate else []
            )
        self._offload = Offload(self.optimizer, self.device)
        self._saver = checkpoint.Saver(self.optimizer)

    def close(self) -> None:
        self._exits.close()

    def shard(self) -> Shard:
        is_last_stage = parallel_state.is_pipeline_last_stage()
        is_first_of_stage = parallel_state.get_tensor_and_context_parallel_rank() == 0
        return Shard(parallel_state.get_data_parallel_rank(), returns_results=is_last_stage and is_first_of_stage)

    def scores(self, batches: list[Batch], reference: bool, scoring: ScoringOptions) -> Scores | None:
        """A policy's or a teacher's, for the response tokens of all the micro-batches in turn, on the host."""
        outputs = cast(list[Scores], self._infer(batches, reference, scoring))
        if not self.shard().returns_results:
            return None
        first, *others = outputs
        return first.map(_join_on_host, *others)

    def values(self, batches: list[Batch]) -> CriticValues | None:
        """A critic's, for the response tokens of all the micro-batches in turn, on the host."""
        outputs = cast(list[CriticValues], self._infer(batches, reference=False, scoring={}))
        if not self.shard().returns_results:
            return None
        first, *others = outputs
        return first.map(_join_on_host, *others)

    def update(
        self, batches: list[Batch], loss: Loss | CriticLoss, scoring: ScoringOptions, step: bool = True
    ) -> UpdateResult:
        """Without `step`, it only evaluates the loss: no backward pass, and no optimizer step."""
        with torch.set_grad_enabled(step):
            sums = self.backward(batches, loss, scoring)
        metrics: dict[str, float] = {}
        if step:
            metrics |= self.optimizer.step()
            if self.recipe.model.router_bias_update_rate and not metrics["skipped_updates"]:
                self.routers.update_biases(self.recipe.model.router_bias_update_rate)
            if self._mtp_loss:
                metrics |= self._mtp_loss.finish_update()
        else:
            self.optimizer.finish_parameter_sync()
        metrics |= self.routers.metrics()
        return UpdateResult(metrics, sums if self.shard().returns_results else {})

    def backward(self, batches: list[Batch], loss: Loss | CriticLoss, scoring: ScoringOptions) -> dict[str, float]:
        """Compute the gradients, if they are enabled. Returns the sums of `UpdateResult`."""
        microbatches = self._lay_out(batches)
        aux_loss_coef = self.recipe.model.router_aux_loss_coef
        if aux_loss_coef and self.routers.experts:
            # The auxiliary loss of the first micro-batch already needs the experts' load over all of them.
            with torch.no_grad():
                self._run(microbatches, _no_loss, {})

        self.optimizer.zero_gradients()
        mtp_loss = self._mtp_loss if torch.is_grad_enabled() else None
        if mtp_loss:
            self.optimizer.finish_parameter_sync()
            mtp_loss.start_update()
        results = self._run(microbatches, partial(_weighted_loss, loss), scoring, aux_loss_coef, mtp_loss)

        # They stay tensors until the end, since reading one waits for the device.
        sums: dict[str, Tensor | float] = dict(self._flops.count(microbatches))
        for microbatch_sums in results:
            for name, value in microbatch_sums.items():
                sums[name] = value + sums.get(name, 0)
        return {name: float(value) for name, value in sums.items()}

    @torch.no_grad()
    def layer_outputs(self, batches: list[Batch]) -> dict[int, LayerOutput]:
        """For one sequence, after each layer of this rank. 0 is the embedding, and the layers count from 1."""
        layers: dict[int, nn.Module] = {}
        for chunk in self.model.chunks:
            if chunk.pre_process:
                layers[0] = chunk.embedding
            for layer in chunk.decoder.layers:
                layers[layer.layer_number] = layer

        microbatches = self._lay_out(batches)
        self.optimizer.finish_parameter_sync()
        with recording(layers) as outputs:
            self._run(microbatches, _no_loss, {})
        self.optimizer.finish_parameter_sync()

        if not len(batches[0]):  # another shard has the sequence
            return {}
        positions = own_tokens(microbatches[0].positions.T).cpu()
        return {number: LayerOutput(positions, hidden_states) for number, hidden_states in outputs.items()}

    def peak_flops(self) -> float | None:
        return peak_flops(self.model, self.device)

    def start_profile(self) -> None:
        self._profile = torch.profiler.profile(record_shapes=True)
        self._profile.start()

    def finish_profile(self, folder: Path) -> None:
        self._profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(folder / f"rank_{torch.distributed.get_rank()}.json"))

    def held_weights(self) -> HeldWeights:
        """This rank's slices of the tensors of a Hugging Face folder. Every rank must call it."""
        self.optimizer.finish_parameter_sync()
        return self.model.held_weights(self.optimizer.shard_of, self.optimizer.read)

    def offload(self, *parts: Part) -> None:
        """Keep these on the host, and any other on the device."""
        self.optimizer.finish_parameter_sync()
        self._offload.hold(parts)

    def export(self, folder: Path) -> None:
        write_folder(folder, self.held_weights(), self.model.source, self.recipe)

    def export_adapter(self, folder: Path) -> None:
        assert self.model.adapters
        self.optimizer.finish_parameter_sync()
        factors = self.model.adapters.factors(self.optimizer.read)
        if factors:
            write_adapter(folder, factors, self.recipe.model)

    def start_save(self, folder: Path) -> None:
        self.optimizer.finish_parameter_sync()
        self._saver.start(folder)

    def finish_save(self, wait: bool = True) -> None:
        self._saver.finish(wait)

    def load(self, folder: Path) -> None:
        self.optimizer.finish_parameter_sync()
        checkpoint.load(folder, self.optimizer)

    @torch.no_grad()
    def start_from(self, folder: Path) -> None:
        self.load(folder)
        self.optimizer.forget_updates()
        if self._reference:
            self._reference.take_current_weights()

    @torch.no_grad()
    def _infer(self, batches: list[Batch], reference: bool, scoring: ScoringOptions) -> list[Output]:
        """Each micro-batch's output, on the last pipeline stage."""
        self.optimizer.finish_parameter_sync()
        with self._reference_weights() if reference else nullcontext():
            outputs = self._run(self._lay_out(batches), _no_loss, scoring)
            self.optimizer.finish_parameter_sync()
        return outputs

    def _reference_weights(self) -> AbstractContextManager[None]:
        if self.model.adapters:
            return self.model.adapters.switched_off()
        assert self._reference is not None
        return self._reference.swapped_in()

    def _lay_out(self, batches: list[Batch]) -> list[Microbatch]:
        context_rank = parallel_state.get_context_parallel_rank()
        return [lay_out(batch, self.recipe, context_rank, self.device) for batch in batches]

    def _run[Result](
        self,
        microbatches: list[Microbatch],
        loss_function: LossFunction[Result],
        scoring: ScoringOptions,
        aux_loss_coef: float = 0,
        mtp_loss: MtpLoss | None = None,
    ) -> list[Result]:
        options = ScoringOptions(
            temperature=self.recipe.generation.temperature,
            top_k=self.recipe.generation.top_k,
            top_p=self.recipe.generation.top_p,
            vocab_size=self.model.shape.vocab_size,
            float32=self.recipe.model.float32_head,
        )
        options.update(scoring)
        self.routers.reset(aux_loss_coef)
        try:
            return run_schedule(self.optimizer.chunks, self.routers, microbatches, loss_function, options, mtp_loss)
        finally:
            self.routers.release_microbatches()


def _no_loss(output: Output, batch: Batch) -> tuple[Tensor, Output]:
    """Megatron's schedule wants a loss even where it only goes forward."""
    return _per_token(output).new_zeros(()), output


def _weighted_loss(loss: Loss | CriticLoss, output: Output, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the update's loss, and its sums of that and of the loss's metrics."""
    per_token = _per_token(output)
    if not len(per_token):
        # A zero that depends on the model, so that this rank still takes part in the backward pass.
        return per_token.sum(), {}

    result = loss(output, batch)  # type: ignore[arg-type]  # the caller gives the kind of loss that fits the role
    if isinstance(result, tuple):
        token_losses, metrics = result
    else:
        token_losses = result
        metrics = {}
    for name, value in {"loss": token_losses, **metrics}.items():
        if value.shape != per_token.shape:
            raise InputError(
                f"A loss must give its {name} for each response token, not in the shape {list(value.shape)}."
            )

    total = (token_losses * batch["loss_weights"]).sum()
    sums = {"loss": total.detach()}
    for name, value in metrics.items():
        sums[name] = value.detach().double().sum()
    return total, sums


def _per_token(output: Output) -> Tensor:
    """[R]: the field that is always there."""
    return output.values if isinstance(output, CriticValues) else output.logprobs


def _join_on_host(*parts: Tensor) -> Tensor:
    return torch.cat(parts).cpu()
