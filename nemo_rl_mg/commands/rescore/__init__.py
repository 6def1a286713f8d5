"""`nemo-rl-mg rescore`: a run's saved samples, under the reward as it is now."""

from nemo_rl_mg.commands.rescore.command import rescore

__all__ = ["rescore"]
