"""The worked examples in the docstrings of `microbatch` and `prefix_tree`."""

import numpy as np
import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.models.prefix_tree import PrefixTree
from nemo_rl_mg.policy.microbatch import lay_out
from nemo_rl_mg.policy.prefixes import find_prefixes, tree_line
from nemo_rl_mg.rollout.samples import Branch, Sample, to_batch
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
        assert microbatch.positions.tolist() == [[0, 1, 2, 3, 3]]

    run_ranks(1, check)


def test_a_tree_has_the_places_segments_and_contexts_of_its_docstring():
    a, b, c, x, z, y, end = range(1, 8)
    batch = Batch.from_sequences([[a, b, y], [a, b, c, x], [a, b, c, z]], [[end]] * 3)
    line = tree_line(batch, find_prefixes(batch))
    assert batch.tokens[line.token_at].tolist() == [a, b, c, x, z, y]
    assert (line.positions.tolist(), line.parents.tolist()) == ([0, 1, 2, 3, 3, 2], [-1, 0, 1, 2, 2, 1])
    tree = PrefixTree(line.parents, line.positions, torch.device("cpu"))
    segments = [(one.start, one.subtree_end, one.level) for one in tree.segments()]
    assert segments == [(0, 6, 0), (2, 5, 1), (3, 4, 2), (4, 5, 2), (5, 6, 1)]

    def convolution(packed, bounds):
        assert (packed.tolist(), bounds.tolist()) == ([[a, b, c, x, b, c, z, a, b, y]], [0, 4, 7, 10])
        return packed

    assert tree.convolve(batch.tokens[line.token_at][None], 3, convolution).tolist() == [[a, b, c, x, z, y]]


def test_a_fork_has_its_parents_routes_unless_other_weights_computed_it():
    def branch(prompt, mark, version):
        routes = np.full((len(prompt) + 1, 1, 1), mark, np.uint8)
        made = Branch(np.array(prompt, np.int32))
        made.extend(Completion(0, np.array([8, 9], np.int32), np.zeros(2), True, None, routes, np.full(2, version)))
        return made

    branches = [branch([1, 2], 1, version=0), branch([1, 2, 8, 9, 3], 2, version=0), branch([1, 2, 8, 4], 3, version=1)]
    batch = to_batch([Sample(Prompt(0, None, "", None), branches)], version=1)
    routes = [one.flatten().tolist() for one in batch.routes.split(batch.lengths.tolist())]
    assert routes == [[1] * 4, [1, 1, 1, 2, 2, 2, 2], [3] * 6]
