"""The update on branching episodes, with prefix trees and without. Run: python -m benchmarks.trees

The model is a random hybrid of Mamba, attention and MLP layers, on one rank and on two of context parallelism. An
episode is a system prompt that all share, its group's task, and eight turns. Before each turn but the first, a
sub-agent branches off for one reply.
"""

import tempfile
import time
from pathlib import Path

import torch

from nemo_rl_mg.batch import Batch
from tests.support import oracle
from tests.support.models import VOCAB, save_model
from tests.support.workers import on_ranks, recipe_for

GROUPS, EPISODES, TURNS = 2, 2, 8
SYSTEM, TASK, REPLY, RESULT = 128, 64, 32, 48
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "head_dim": 64,
    "mamba_num_heads": 16,
    "mamba_head_dim": 64,
    "ssm_state_size": 64,
    "max_position_embeddings": 2048,
}


def branching_episodes():
    torch.manual_seed(0)

    def text(tokens, is_sampled=False):
        return [(token, is_sampled) for token in torch.randint(VOCAB, (tokens,)).tolist()]

    system, sequences, groups = text(SYSTEM), [], []
    for group in range(GROUPS):
        task = system + text(TASK)
        for _ in range(EPISODES):
            history = task + text(REPLY, True)
            for _ in range(TURNS - 1):
                history += text(RESULT)
                sequences.append([(token, False) for token, _ in history] + text(8) + text(REPLY, True))
                history += text(REPLY, True)
            sequences.append(history)
            groups += [group] * TURNS
    tokens, is_response = zip(*(pair for sequence in sequences for pair in sequence), strict=True)
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    batch = Batch(torch.tensor(tokens, dtype=torch.int32), torch.tensor(is_response), lengths, torch.tensor(groups))
    return batch.with_sequence_fields(advantages=torch.randn(len(batch)))


def measure(folder, layout, shares, batch):
    def update(rank):
        rank.update(batch.select(torch.arange(2)))  # to warm up
        started = time.perf_counter()
        computed = rank.computed_tokens(batch)
        return computed, time.perf_counter() - started

    settings = f"train.share_prompts={shares}", "train.tokens_per_microbatch=4096"
    return on_ranks(recipe_for(folder, layout, *settings), update)


if __name__ == "__main__":
    episodes = branching_episodes()
    distinct = oracle.distinct_inputs(episodes)
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch), "nemotron_h", **SIZES)
        print("| Layout | Computed over distinct tokens: off | On | The update is faster by |\n|---|---|---|---|")
        for name, sizes in (("One rank", ""), ("CP 2", "context=2")):
            (all_tokens, slow), (tokens, fast) = (measure(model, sizes, shares, episodes) for shares in (False, True))
            print(f"| {name} | {all_tokens / distinct:.2f} | {tokens / distinct:.2f} | {slow / fast:.1f} |", flush=True)
