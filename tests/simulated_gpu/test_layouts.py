"""On a simulated GPU too, with either layer spec, the layout never changes the answer."""

import pytest

from tests.support import agreement
from tests.support.layouts import LAYOUTS, MACHINES, cases
from tests.support.workers import gpu_recipe_for

CASES = [
    pytest.param(layer_spec, dtype, *case.values, marks=case.marks)
    for machine, (device, layer_spec, dtype) in MACHINES.items()
    if device == "cuda"
    for case in cases(machine)
]


@pytest.mark.parametrize(("layer_spec", "dtype", "family", "layout"), CASES)
def test_a_worker_matches_transformers(small_model, layer_spec, dtype, family, layout):
    folder = agreement.model_for(small_model, family, dtype)
    agreement.check(gpu_recipe_for(folder, layer_spec, LAYOUTS[layout], f"model.dtype={dtype}"))
