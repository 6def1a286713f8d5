"""The `transformers` engine on a simulated GPU. A rehearsal takes it where vLLM's CPU back end can't serve."""

import numpy as np
import pytest
import torch

from nemo_rl_mg.batch import Batch
from tests.support import agreement, engines, oracle
from tests.support.layouts import BFLOAT16_LOGPROBS
from tests.support.ranks import run_ranks
from tests.support.workers import gpu_recipe_for

PROMPTS = [[3, 4, 5], [3, 4, 5], [9, 8, 7, 6, 5]]


# Not Qwen3-Next: these ranks fork from a trainer's process, where `transformers` has already taken the trainer's scans.
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "nemotron_h_moe", "deepseek_v3"])
def test_it_takes_weights_from_the_gpu_and_samples_from_them(small_model, family):
    folder = agreement.model_for(small_model, family, "bfloat16")
    recipe = gpu_recipe_for(folder, "portable", "generation.backend=transformers generation.top_k=101")

    def generate():
        worker = engines.new_worker(recipe, stop_ids=set())
        for parameter in worker.engine.model.parameters():
            parameter.fill_(torch.nan)
        weights = {name: tensor.cuda() for name, tensor in oracle.read_weights(folder).items()}
        engines.sync(worker, weights, device="cuda", bucket_bytes=1 << 20)
        return engines.generate(worker, PROMPTS, length=6, top_k=101, top_p=0.99999)

    (completions,) = run_ranks(1, generate, device="simulated")
    batch = Batch.from_sequences(PROMPTS, [completion.ids for completion in completions])
    sampled = torch.from_numpy(np.concatenate([completion.logprobs for completion in completions]))
    assert (sampled - oracle.scores(oracle.load(folder), batch).logprobs).abs().mean() < BFLOAT16_LOGPROBS
