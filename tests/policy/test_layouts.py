"""The layout never changes the answer."""

import pytest

from tests.support import agreement
from tests.support.layouts import LAYOUTS, cases
from tests.support.workers import recipe_for


@pytest.mark.parametrize(("family", "layout"), cases("CPU, float32"))
def test_logprobs_gradients_and_export_match_transformers(small_model, family, layout):
    agreement.check(recipe_for(small_model(family), LAYOUTS[layout]))


@pytest.mark.parametrize(("family", "layout"), cases("CPU, bfloat16"))
def test_bfloat16_is_close_to_transformers_in_float32(small_model, family, layout):
    folder = agreement.model_for(small_model, family, "bfloat16")
    agreement.check(recipe_for(folder, LAYOUTS[layout], "model.dtype=bfloat16"))
