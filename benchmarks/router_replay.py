"""How far the trainer is from vLLM on a bfloat16 MoE, with and without its routes. Run: python -m benchmarks.router_replay"""

import dataclasses
import tempfile
from pathlib import Path

import torch

from nemo_rl_mg.batch import Batch
from tests.support import engines
from tests.support.models import save_model
from tests.support.workers import on_ranks, recipe_for

SIZES = {
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}


def score(rank, batch, replays):
    """The log-probs, and the share of (token, layer) pairs whose experts are the generator's."""
    agreements = []

    def compare(router, inputs, output):
        microbatch = rank.worker.routers._routing
        wanted = routes.pop(0) if router.layer_number == SIZES["num_hidden_layers"] else routes[0]
        assert len(wanted) == microbatch.tokens.numel()
        agreements.append(output[1].gather(1, wanted[:, router.layer_number - 1].long()).all(1))

    routes = [one.routes[:-1] for one in rank.share(batch)]  # a sequence to a micro-batch
    hooks = [router.register_forward_hook(compare) for router in rank.worker.routers.modules]
    logprobs = rank.logprobs(batch if replays else dataclasses.replace(batch, routes=None))
    for hook in hooks:
        hook.remove()
    return logprobs, torch.cat(agreements).double().mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), "qwen3_moe", dtype=torch.bfloat16, **SIZES)
        recipe = recipe_for(
            model,
            "",
            "model.dtype=bfloat16",
            "generation.backend=vllm",
            "train.tokens_per_microbatch=1",
            "generation.max_new_tokens=64",
        )
        prompts = torch.randint(101, (32, 16), generator=torch.Generator().manual_seed(0)).tolist()
        completions = engines.generate(engines.worker_for(recipe), prompts, length=64)
        routes = torch.cat(
            [torch.from_numpy(one.routes.astype("int16"))[[*range(len(one.routes)), -1]] for one in completions]
        )
        batch = dataclasses.replace(Batch.from_sequences(prompts, [one.ids for one in completions]), routes=routes)
        sampled = torch.cat([torch.from_numpy(one.logprobs) for one in completions])
        print("| Replay | Routes equal | `token_mult_prob_error` | Largest gap in log-prob |\n|---|---|---|---|")
        for replays, (logprobs, share) in zip(
            ("off", "on"), on_ranks(recipe, lambda rank: [score(rank, batch, on) for on in (False, True)]), strict=True
        ):
            gaps = (logprobs - sampled).abs()
            print(f"| {replays} | {share:.1%} | {gaps.exp().mean():.4f} | {gaps.max():.2f} |")
