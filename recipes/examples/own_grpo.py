"""GRPO, as a loop of one's own: python own_grpo.py RECIPE [key=value ...]

The task is to repeat a number's last digit. Try it with grpo-small-hybrid-cpu.
"""

import random
import sys

import torch

from nemo_rl_mg import Generator, Policy

STEPS, PROMPTS, GROUP, ENTROPY_COEF = 80, 16, 8, 0.15


def loss(scores, batch):
    """The importance ratio is 1 but for rounding, since each batch gets one update."""
    ratio = (scores.logprobs - batch["generator_logprobs"]).exp()
    return -batch.spread(batch["advantages"]) * ratio - ENTROPY_COEF * scores.entropy


with Policy(sys.argv[1], sys.argv[2:]) as policy, Generator(policy) as generator:
    numbers = random.Random(0)
    for step in range(1, STEPS + 1):
        prompts = [str(numbers.randrange(100, 1000)) for _ in range(PROMPTS)]
        batch = generator.generate(prompts, samples_per_prompt=GROUP)

        digits = [prompts[index][-1] for index in batch.groups]
        counts = [text.count(digit) for text, digit in zip(generator.decode(batch), digits, strict=True)]
        rewards = torch.tensor(counts).view(PROMPTS, GROUP) / policy.recipe.generation.max_new_tokens

        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        batch = batch.with_sequence_fields(advantages=advantages.flatten())

        metrics = policy.update(batch, loss, entropy=True)
        print(f"step {step}  reward {rewards.mean():.3f}  norm {metrics['grad_norm']:.2f}")

    policy.export("grpo-model")
