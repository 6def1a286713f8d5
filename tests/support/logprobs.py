"""Random cases for `token_logprobs`, and what a full sort in float64 makes of them."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist

from nemo_rl_mg.kernels import Scores, token_logprobs

KINDS = ("plain", "ties", "flat", "huge", "peaked", "empty", "recorded")
FIELDS = ("logprobs", "unfiltered", "entropy", "top_logprobs")


@dataclass
class Case:
    kind: str
    hidden: torch.Tensor
    weight: torch.Tensor
    targets: torch.Tensor
    options: dict


def make_case(seed, ranks, half=torch.bfloat16):
    """Inputs lie on a grid, so that float32 multiplies them exactly, and both sides see the same ties."""
    choose, generator, kind = random.Random(seed).choice, torch.Generator().manual_seed(seed), KINDS[seed % len(KINDS)]
    vocab, tokens = choose([2, 7, 101, 700, 9000]), 0 if kind == "empty" else ranks * choose([1, 4])
    rows = (-(-vocab // ranks) + choose([0, 5])) * ranks
    grid = 2 if kind == "ties" else 32
    hidden, weight = (torch.randn(size, 8, generator=generator).mul(grid).round() / grid for size in (tokens, rows))
    hidden *= {"flat": choose([0, 2**-10]), "huge": 2**13, "peaked": 4}.get(kind, 1)
    weight[vocab:] = 50
    options = {
        "temperature": choose([1.0, 0.6, 1.3]),
        "top_k": choose([None, None, None, 1, 2, 50, 5000]),
        "top_p": choose([1.0, 1.0, 0.9513, 0.6011, 1e-6]),
        "vocab_size": vocab,
        "sequence_parallel": choose([False, True]),
        "unfiltered": choose([False, True]),
        "entropy": choose([False, True]),
        "top_logprobs": choose([0, 0, 2]),
    }
    if kind == "recorded":
        options["kept_ids"] = torch.randint(-1, vocab, (tokens, choose([1, 6])), generator=generator)
        options["kept_ids"][: choose([0, 1])] = -1
    if kind == "ties":
        hidden, weight, options["float32"] = hidden.to(half), weight.to(half), choose([False, False, True])
    likeliest = (hidden.float() @ weight[:vocab].float().T).argmax(1)
    targets = torch.randint(vocab, (tokens,), generator=generator)
    return Case(kind, hidden, weight, likeliest.where(torch.arange(tokens) % 2 == 0, targets), options)


def kept_by_sorting(logits, top_k, top_p):
    rising, order = logits.sort(stable=True)
    if top_k and top_k < logits.shape[1]:
        rising = rising.masked_fill(rising < rising[:, -top_k, None], -torch.inf)
    is_kept = rising > -torch.inf
    if top_p < 1:
        is_kept &= rising.softmax(1).cumsum(1) > 1 - top_p
    is_kept[:, -1] = True
    return is_kept.scatter(1, order, is_kept)


def reference(hidden, weight, case, top_ids):
    options, targets = case.options, case.targets[:, None]
    logits = hidden @ weight[: options["vocab_size"]].T
    if not options.get("float32"):
        logits = logits + (logits.to(case.hidden.dtype) - logits).detach()
    logits = logits / options["temperature"]
    is_kept = kept_by_sorting(logits.detach(), options["top_k"], options["top_p"])
    for row, ids in enumerate(options.get("kept_ids", [])):
        if (ids >= 0).any():
            is_kept[row] = torch.isin(torch.arange(logits.shape[1]), ids)
    outside, is_kept = ~is_kept.gather(1, targets)[:, 0], is_kept.scatter(1, targets, True)
    table, whole = logits.masked_fill(~is_kept, -torch.inf).log_softmax(1), logits.log_softmax(1)
    entropy = -(table.exp() * table.masked_fill(~is_kept, 0)).sum(1)
    top = None
    if top_ids is not None:  # which of several equal tokens is named is left open
        top = whole.gather(1, top_ids)
        assert torch.equal(top, whole.topk(top_ids.shape[1]).values)
        assert top_ids.diff().all()
    return Scores(table.gather(1, targets)[:, 0], outside, whole.gather(1, targets)[:, 0], entropy, top)


def check_case(case, group=None, device="cpu"):
    size, rank = (1, 0) if group is None else (dist.get_world_size(), dist.get_rank())

    def share(values, is_split):
        return values.tensor_split(size)[rank] if is_split else values

    splits = case.options["sequence_parallel"], True
    ours = [
        share(x, split).clone().to(device).requires_grad_()
        for x, split in zip((case.hidden, case.weight), splits, strict=True)
    ]
    exact = [x.double().requires_grad_() for x in (case.hidden, case.weight)]
    options = {key: value.to(device) if torch.is_tensor(value) else value for key, value in case.options.items()}
    scores = token_logprobs(*ours, case.targets.to(device), group=group, **options).map(torch.Tensor.cpu)
    wanted = reference(*exact, case, scores.top_ids)
    assert torch.equal(scores.outside, wanted.outside)

    generator, losses = torch.Generator().manual_seed(0), [0, 0]
    for name in (name for name in FIELDS if name == "logprobs" or case.options[name]):
        pair = getattr(scores, name), getattr(wanted, name)
        torch.testing.assert_close(pair[0].double(), pair[1], rtol=1e-5, atol=1e-5)
        factors = torch.randn(pair[0].shape, generator=generator)
        losses = [loss + (values * factors).sum() for loss, values in zip(losses, pair, strict=True)]
    torch.autograd.backward(losses)
    # A gradient is a sum of terms as large as the other factor, each rounded to the inputs' precision.
    precision = 1e-5 if case.hidden.dtype == torch.float32 else 4 * torch.finfo(case.hidden.dtype).eps
    others = case.weight[: case.options["vocab_size"]], case.hidden
    for mine, whole, split, other in zip(ours, exact, splits, others, strict=True):
        scale = max([0, *other.abs().flatten().tolist()])
        torch.testing.assert_close(
            mine.grad.cpu().double(), share(whole.grad, split), rtol=precision, atol=precision * scale
        )


def check_cases(seeds, group=None, **options):
    device = options.pop("device", "cpu")
    for seed in seeds:
        case = make_case(seed, 1 if group is None else group.size(), **options)
        try:
            check_case(case, group, device)
        except Exception as error:
            error.add_note(f"Seed {seed}: {case.kind}, {case.options}")
            raise
