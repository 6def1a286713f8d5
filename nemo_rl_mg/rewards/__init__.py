"""Reward functions, and the processes that run them."""

from nemo_rl_mg.rewards.math import math_reward

__all__ = ["math_reward"]
