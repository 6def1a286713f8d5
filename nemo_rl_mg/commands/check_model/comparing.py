"""What `transformers` computes for the small model, and how far the trainer is from that."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from nemo_rl_mg.commands.check_model.measuring import first_sequence, random_batch
from nemo_rl_mg.commands.rehearse import oracle

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Gap:
    what: str
    size: float  # relative to the value in `transformers`
    where: str = ""

    @property
    def is_too_large(self) -> bool:
        return not self.size <= TOLERANCE  # which a NaN is too


class Expected:
    def __init__(self, folder: Path) -> None:
        self._model = oracle.load(folder)
        for module in self._model.modules():
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # Megatron trains that row
        self._logprobs = _logprobs(self._model)
        (self._logprobs * random_batch()["loss_weights"]).sum().backward()

    @torch.no_grad()
    def gaps(self, folder: Path) -> list[Gap]:
        """From what `measure` has written there."""
        logprobs, streams = torch.load(folder / "outputs.pt")
        of_logprobs = Gap("log-probs", self._logprob_gap(logprobs), self._first_layer_apart(streams))
        return [of_logprobs, self._gradient_gap(folder), self._export_gap(folder / "weights")]

    def _logprob_gap(self, logprobs: Tensor) -> float:
        return (logprobs / self._logprobs - 1).abs().max().item()

    def _first_layer_apart(self, streams: dict[int, Tensor]) -> str:
        inputs = first_sequence().tokens[None, :-1].long()
        *wanted, _ = self._model(inputs, use_cache=False, output_hidden_states=True).hidden_states  # the last is normed
        if len(streams) != len(wanted) + 1:  # the bridge makes two layers of each in some families
            return ""
        for number, (stream,) in enumerate(wanted):
            found = streams[number][: len(stream)]  # without its padding
            if found.shape != stream.shape:
                return ""
            if not _distance(found, stream) <= TOLERANCE:
                return f"from layer {number} of {len(wanted)} on" if number else "from the embedding on"
        return "in the last layer, after it, or only in a batch"

    def _gradient_gap(self, folder: Path) -> Gap:
        shifted = oracle.load(folder / "gradients").state_dict()
        shifts = oracle.load(folder / "zeros").state_dict()
        distances = {}
        for name, weight in self._model.named_parameters():
            wanted = torch.zeros_like(weight) if weight.grad is None else weight.grad
            distances[name] = _distance(shifted[name] - shifts[name], wanted)
        return _largest("gradients", distances)

    def _export_gap(self, folder: Path) -> Gap:
        exported = oracle.load(folder)
        tensors = exported.state_dict()
        distances = {name: _distance(tensors[name], wanted) for name, wanted in self._model.state_dict().items()}
        distances["its log-probs"] = self._logprob_gap(_logprobs(exported))
        return _largest("export", distances)


def _logprobs(model: nn.Module) -> Tensor:
    """Of the batch's response tokens, a sequence at a time."""
    batch = random_batch()
    lengths = batch.lengths.tolist()
    parts = []
    for tokens, is_response in zip(batch.tokens.long().split(lengths), batch.is_response.split(lengths), strict=True):
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        of_next_tokens = logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        parts.append(of_next_tokens[is_response[1:]])
    return torch.cat(parts)


def _distance(found: Tensor, wanted: Tensor) -> float:
    distance = (found - wanted).double().norm() / wanted.double().norm().clamp(min=1e-12)
    return float(distance.nan_to_num(torch.inf))


def _largest(what: str, distances: dict[str, float]) -> Gap:
    name = max(distances, key=distances.__getitem__)
    return Gap(what, distances[name], f"most in {name}")
