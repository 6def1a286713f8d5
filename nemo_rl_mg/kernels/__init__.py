"""Log-probs from hidden states. This package needs only torch, and Triton on a GPU."""

from nemo_rl_mg.kernels.logprobs import token_logprobs
from nemo_rl_mg.scores import Scores

__all__ = ["Scores", "token_logprobs"]
