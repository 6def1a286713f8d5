"""`nemo-rl-mg audit`: a reward, tried on replies that are known to be right or wrong."""

from nemo_rl_mg.commands.audit.command import audit, audit_prompts, spread_prompts

__all__ = ["audit", "audit_prompts", "spread_prompts"]
