"""DPO, as a loop of one's own: python own_loop.py RECIPE [key=value ...]"""

import sys

import torch
from transformers import AutoTokenizer

from nemo_rl_mg import Batch, Policy

BETA, STEPS = 0.5, 10
PREFERENCES = [("12", "2222", "1111"), ("34", "4444", "3333"), ("56", "6666", "5555")]  # prompt, better, worse


def weighted(scores, batch):
    return batch.spread(batch["slopes"]) * scores.logprobs


with Policy(sys.argv[1], sys.argv[2:]) as policy:
    encode = AutoTokenizer.from_pretrained(policy.recipe.model.name).encode
    prompts = [encode(prompt) for prompt, *replies in PREFERENCES for _ in replies]
    responses = [encode(reply, add_special_tokens=False) for _, *replies in PREFERENCES for reply in replies]
    batch = Batch.from_sequences(prompts, responses, groups=torch.arange(len(prompts)) // 2)
    batch = batch.with_token_fields(loss_weights=torch.ones(batch.response_tokens))
    reference = batch.sum_by_sequence(policy.logprobs(batch))

    for step in range(STEPS):
        # A pair may be split between ranks, so the loss is worked out here, and the ranks get its slopes.
        gains = (batch.sum_by_sequence(policy.logprobs(batch)) - reference).requires_grad_()
        loss = -torch.nn.functional.logsigmoid(BETA * (gains[::2] - gains[1::2])).mean()
        (slopes,) = torch.autograd.grad(loss, gains)
        metrics = policy.update(batch.with_sequence_fields(slopes=slopes), weighted)
        print(f"step {step}  loss {loss:.4f}  norm {metrics['grad_norm']:.2f}")

    policy.export("dpo-model")
