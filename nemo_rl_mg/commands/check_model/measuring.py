"""What the real policy worker computes for the small model, as one rank."""

from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.commands.check_model.small import VOCABULARY
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.files import writing
from nemo_rl_mg.policy.launch import start_worker
from nemo_rl_mg.scores import Scores

# Of prompts and responses. The first two share their prompt, and all but the last are longer than a small window.
LENGTHS = ((9, 70), (9, 12), (20, 23), (3, 2))


def random_batch() -> Batch:
    """The same one each time. Its loss is the sum of its log-probs times their `loss_weights`."""
    generator = torch.Generator().manual_seed(0)
    prompts = {length: torch.randint(VOCABULARY, (length,), generator=generator) for length, _ in LENGTHS}
    responses = [torch.randint(VOCABULARY, (length,), generator=generator) for _, length in LENGTHS]
    groups = [length for length, _ in LENGTHS]
    batch = Batch.from_sequences([prompts[group] for group in groups], responses, groups)
    return batch.with_token_fields(loss_weights=torch.randn(batch.response_tokens, generator=generator))


def first_sequence() -> Batch:
    return random_batch().select(torch.tensor([0]))


def measure(recipe: ResolvedRecipe, folder: Path) -> None:
    """Writes outputs.pt, and three exports: of the weights, of the gradients in their place, and of zeros.

    An export gives the gradients the names and shapes that `transformers` has. It also adds 1 to some norms' scales,
    which the export of zeros shows.
    """
    worker = start_worker(recipe, "policy", folder / "store", rank=0)

    def export(name: str) -> None:
        (folder / name).mkdir()
        worker.export(folder / name)

    export("weights")
    batch = random_batch()
    scores = worker.scores([batch], reference=False, scoring={})
    assert scores is not None
    streams = {number: output.hidden_states for number, output in worker.layer_outputs([first_sequence()]).items()}
    with writing(folder), (folder / "outputs.pt").open("wb") as file:  # given a path, torch hides the system's error
        torch.save((scores.logprobs, streams), file)

    worker.backward([batch], _logprobs, scoring={})
    for weight in worker.optimizer.weights():
        weight.data.zero_()
    export("zeros")
    for weight, gradient in zip(worker.optimizer.weights(trained=True), worker.optimizer.gradients(), strict=True):
        weight.data.copy_(gradient)
    export("gradients")


def _logprobs(scores: Scores, batch: Batch) -> Tensor:
    return scores.logprobs
