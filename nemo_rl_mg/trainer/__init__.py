"""The loop, and the run around it."""

from nemo_rl_mg.trainer.supervisor import train

__all__ = ["train"]
