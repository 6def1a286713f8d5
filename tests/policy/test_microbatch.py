"""The worked examples in the docstrings of `microbatch` and `prefixes`."""

import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.policy.microbatch import lay_out
from nemo_rl_mg.policy.prefixes import prefixes_to_skip
from tests.support.ranks import run_ranks
from tests.support.workers import recipe_for


def test_a_shared_prompt_is_laid_out_once_and_predicts_both_responses(small_model):
    a, b, c, x, y, z, w = range(1, 8)
    batch = Batch.from_sequences([[a, b, c], [a, b, c]], [[x, y], [z, w]], groups=[0, 0])
    recipe = recipe_for(small_model("llama"))

    def check():
        microbatch = lay_out(batch, recipe, 0, torch.device("cpu"))
        assert microbatch.tokens.tolist() == [[a, b, c, x, z]]
        assert microbatch.counts.T.tolist() == [[2, 2, 2, 1, 1]]
        assert microbatch.targets.tolist() == [x, y, z, w]
        assert microbatch.scored.tolist() == [2, 3, 2, 4]
        assert microbatch.computed_tokens == 5
        assert microbatch.attention_pairs == 1 + 2 + 3 + 4 + 4
        index = microbatch.packed_seq_params.shared_prefix_index
        assert index.expand.tolist() == [0, 1, 2, 3, 0, 1, 2, 4]
        assert index.deduplicate.tolist() == [0, 1, 2, 3, 7]
        assert index.positions.tolist() == [0, 1, 2, 3, 3]

    run_ranks(1, check)


def test_the_skipped_tokens_are_cut_down_to_a_multiple():
    batch = Batch.from_sequences([[1, 2, 3]] * 4, [[4, 5]] * 4, groups=[0] * 4)
    assert prefixes_to_skip(batch, multiple=4).lengths.tolist() == [0, 3, 3, 2]
    assert prefixes_to_skip(batch, multiple=16) is None
