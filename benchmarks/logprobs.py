"""`token_logprobs`, forward and backward, beside a plain all-to-all with a full sort, and beside its matrix products.

Run: python -m benchmarks.logprobs. It uses GPUs where there are any, and needs only torch and Triton.
"""

import argparse
import importlib.util
import os
import tempfile
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single

from nemo_rl_mg.kernels import token_logprobs

# How many tokens hold 95% of SmolLM2's probability, at these quantiles of positions. See benchmarks/nucleus.py.
QUANTILES, NUCLEUS = (0, 0.25, 0.5, 0.75, 0.9, 0.99, 1), (1, 1, 4, 15, 39, 232, 567)


def make_inputs(tokens, size, vocab, device, dtype):
    """Normal logits, each row scaled until its nucleus has the size that is due to it."""
    random = torch.Generator().manual_seed(0)
    weight, hidden = torch.randn(vocab, size, generator=random) / size**0.5, torch.randn(tokens, size, generator=random)
    places, quantiles, logs = torch.rand(tokens, generator=random), torch.tensor(QUANTILES), torch.tensor(NUCLEUS).log()
    upper = torch.searchsorted(quantiles, places).clamp(min=1)
    due = logs[upper - 1].lerp(logs[upper], (places - quantiles[upper - 1]) / quantiles.diff()[upper - 1]).exp().round()
    targets, kept = [], []
    for rows, sizes in zip(hidden.split(256), due.long().split(256), strict=True):
        logits, ids = (rows @ weight.T).topk(min(vocab, 30000))
        low, high = torch.ones(len(rows), 1), torch.full((len(rows), 1), 60.0)
        for _ in range(10):
            middle = (low * high).sqrt()
            is_peaked = (logits * middle).softmax(1).cumsum(1).gather(1, sizes[:, None] - 1) > 0.95
            low, high = low.where(is_peaked, middle), middle.where(is_peaked, high)
        rows *= high
        probabilities = (logits[:, :50] * high).softmax(1)
        is_kept = probabilities.cumsum(1) - probabilities < 0.9
        targets.append(ids.gather(1, torch.multinomial(probabilities * is_kept, 1, generator=random))[:, 0])
        kept.append(ids[:, :50].where(is_kept, -1))
    shard = weight.chunk(dist.get_world_size())[dist.get_rank()].clone()
    return hidden.to(device, dtype), shard.to(device, dtype), torch.cat(targets).to(device), torch.cat(kept).to(device)


def plain(hidden, weight, targets, top_k=None, top_p=1.0, unfiltered=False):
    """Each rank gets the whole vocabulary for its share of the tokens, and sorts it."""
    ranks, logits = dist.get_world_size(), hidden @ weight.T
    logits = torch.cat(all_to_all_single(torch.empty_like(logits), logits).chunk(ranks), 1).float()
    targets = targets.chunk(ranks)[dist.get_rank()][:, None]
    extra = logits.log_softmax(1).gather(1, targets).sum() if unfiltered else 0
    if top_k or top_p < 1:
        rising, order = logits.detach().sort(stable=True)
        if top_k:
            rising.masked_fill_(rising < rising[:, -top_k, None], -torch.inf)
        is_dropped = rising.softmax(1).cumsum_(1) <= 1 - top_p
        del rising
        logits = logits.masked_fill(is_dropped.scatter(1, order, is_dropped).scatter_(1, targets, False), -torch.inf)
        del order
    total = logits.log_softmax(1).gather(1, targets).sum() + extra
    total.backward()
    dist.all_reduce(hidden.grad)
    dist.all_reduce(total := total.detach())
    return total


def ours(hidden, weight, targets, **options):
    scores = token_logprobs(hidden, weight, targets, group=dist.group.WORLD, **options)
    total = scores.logprobs.sum() + (0 if scores.unfiltered is None else scores.unfiltered.sum())
    total.backward()
    return total.detach()


@torch.no_grad()
def products(hidden, weight, targets, buffer, backward):
    """Into memory that is already there. Without keeping the logits, a backward pass needs three more."""
    torch.mm(hidden, weight.T, out=buffer)
    if backward:
        torch.mm(hidden, weight.T, out=buffer)
        hidden.grad, weight.grad = buffer @ weight, buffer.T @ hidden


def liger(hidden, weight, targets):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, targets % len(weight)).backward()


def call(function, hidden, weight, targets):
    """Seconds on the slowest rank, and the result."""
    inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_(), targets
    wait = torch.accelerator.synchronize if not hidden.is_cpu else int
    wait(), dist.barrier()
    start = time.perf_counter()
    result = function(*inputs)
    wait(), dist.barrier()
    return time.perf_counter() - start, (result, inputs[0].grad)


def extra_bytes(function, hidden, weight, targets):
    """The most that the allocator held at once beyond the inputs, apart from the weight's gradient while that exists."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call(function, hidden, weight, targets)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events = [e for e in events if e.device_type().name.lower() == hidden.device.type]
    sizes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    gradient = max(at for at, size in enumerate(sizes) if 0 <= size - weight.nbytes < 1 << 21)
    return max(torch.tensor(sizes[:gradient] + sizes[gradient + 1 :]).cumsum(0).tolist())


def run(rank, options, store):
    warnings.simplefilter("ignore")
    on_gpu = torch.accelerator.is_available()
    device = torch.device(f"cuda:{rank}" if on_gpu else "cpu")
    if on_gpu:
        torch.accelerator.set_device_index(rank)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", KINETO_LOG_LEVEL="5")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{store}", rank=rank, world_size=options.ranks)
    *inputs, kept = make_inputs(
        options.tokens, options.hidden, options.vocab, device, torch.bfloat16 if on_gpu else torch.float32
    )
    buffer, filters = inputs[0].new_zeros(options.tokens, len(inputs[1])), {"top_k": 50, "top_p": 0.9}
    cases = {  # ours, the baseline's, and whether the floor has a backward pass
        "top-k 50, top-p 0.9": (filters, filters, False),
        "the same, with the unfiltered log-prob": (*[filters | {"unfiltered": True}] * 2, True),
        "top-p 0.95": ({"top_p": 0.95}, {"top_p": 0.95}, False),
        "a recorded kept set": ({"kept_ids": kept}, filters, False),
        "no filter": ({}, {}, True),
    }
    report = partial(print, flush=True) if rank == 0 else lambda _: None
    report(
        "| Case | Seconds | Times as fast | Over its products | Extra MiB | Of the baseline's |\n|---|---|---|---|---|---|"
    )
    for name, (mine, theirs, backward) in list(cases.items())[options.first : options.last]:
        functions = partial(ours, **mine), partial(products, buffer=buffer, backward=backward), partial(plain, **theirs)
        rounds = [
            [call(function, *inputs) for function in functions[: 3 if at < 2 else 2]] for at in range(options.repeats)
        ]
        own, floor, baseline = (min(row[at][0] for row in rounds if at < len(row)) for at in range(3))
        for one, other in zip(rounds[0][0][1], rounds[0][2][1], strict=True):
            assert (one - other).norm() <= (5e-2 if on_gpu else 2e-3) * other.norm(), f"{name}: the results differ"
        memory, theirs = extra_bytes(functions[0], *inputs), extra_bytes(functions[2], *inputs)
        report(
            f"| {name} | {own:.3f} | {baseline / own:.1f} | {own / floor:.2f} | {memory / 2**20:.0f} | {memory / theirs:.3f} |"
        )
    if options.last is None:
        larger = inputs[0].repeat(10, 1), inputs[1], inputs[2].repeat(10)
        report(f"No filter, ten times the tokens: {extra_bytes(ours, *larger) / 2**20:.0f} MiB")
        if on_gpu and importlib.util.find_spec("liger_kernel"):
            seconds = min(call(liger, *inputs)[0] for _ in range(options.repeats))
            report(f"Liger's fused loss, on one rank's shard with no exchange, takes {seconds / own:.2f} times as long")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    ranks = min(2, torch.accelerator.device_count() or 2)
    for name, default in {
        "tokens": 1024,
        "hidden": 1024,
        "vocab": 151936,
        "ranks": ranks,
        "repeats": 5,
        "first": 0,
        "last": None,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, f"{folder}/store"), options.ranks)
