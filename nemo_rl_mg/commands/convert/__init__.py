"""From a NeMo-RL recipe or a verl script to one of ours."""

from nemo_rl_mg.commands.convert.conversion import convert

__all__ = ["convert"]
