import pytest
import torch

from nemo_rl_mg.kernels import choice, passes
from tests.support.logprobs import check_cases


@pytest.mark.gpu
def test_triton_agrees_with_the_reference_on_a_gpu():
    assert choice.passes_for(torch.device("cuda")) is not passes
    check_cases(range(280), device="cuda")
