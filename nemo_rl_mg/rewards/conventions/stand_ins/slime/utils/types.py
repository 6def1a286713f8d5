"""All of slime that a reward function needs, for where slime is not installed."""

from nemo_rl_mg.rewards.conventions.slime import Sample

__all__ = ["Sample"]
