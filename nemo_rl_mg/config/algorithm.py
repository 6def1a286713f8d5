"""The algorithm's keys. Each named algorithm is a set of defaults for them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_mg.config.section import Count, NonNegative, Positive, Section, Share, Text, Whole
from nemo_rl_mg.errors import nearest

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling": True, "overlong_share": 0.2},
    "dr_grpo": {"divide_by_std": False, "aggregation": "fixed_length"},
    "gspo": {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence_mean"},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": {"leave_one_out": True, "divide_by_std": False, "kl_in": "reward", "kl_estimator": "k1"},
    "reinforce_pp": {"advantage": "return", "kl_in": "reward", "kl_estimator": "k1"},
    "ppo": {"advantage": "gae", "kl_in": "reward", "kl_estimator": "k1"},
    "sft": {"advantage": "none", "loss": "likelihood"},
    "distill": {"advantage": "none", "loss": "distill", "importance": "none"},
}
SURROGATES = ("clipped", "cispo")  # the losses that are 0 without an advantage
IMITATIONS = ("likelihood", "distill")  # those that need none, and so can be measured on held-out data
BUILT_IN = {"advantage": ("group", "return", "gae", "none"), "loss": (*SURROGATES, *IMITATIONS)}
# Keys that only some algorithms read. With any other, they must keep their defaults.
CRITIC_KEYS = {"gae_lambda", "value_clip", "critic_warmup_steps"}
TEACHER_KEYS = {"distill_top_k", "distill_kl"}
ADVANTAGE_KEYS = {"overlong_share", "leave_one_out", "discount"}


class Algorithm(Section):
    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "sft", "distill"] = "grpo"
    """Sets the defaults of the keys below. Those shown are `grpo`'s."""

    advantage: Text = "group"
    """`group` compares a prompt's samples, `return` whitens rewards to come, `gae` has a critic. `none`, or yours."""
    leave_one_out: bool = False
    """A sample is left out of its own group's mean and standard deviation."""
    divide_by_std: bool = True
    """Divide by the group's standard deviation."""
    discount: Share = 1.0
    """Of later rewards, for each token."""
    gae_lambda: Share = 0.95
    """At 0, an advantage trusts the critic's next value. At 1, it uses the rewards that followed."""
    value_clip: Positive | None = 0.2
    """The critic gains nothing by moving a value further than this within a step."""
    critic_warmup_steps: Whole = 0
    """Steps in which only the critic learns."""
    dynamic_sampling: bool = False
    """Draw more prompts in place of those whose samples all got the same reward."""
    max_sampling_rounds: Count = 10
    """After this many rounds in one step, such groups fill the rest of it."""
    overlong_share: Share = 0.0
    """Over this last share of `generation.max_new_tokens`, a penalty rises from 0 to `overlong_penalty`."""
    overlong_penalty: NonNegative = 1.0
    """Taken from the reward of a response of the greatest length."""
    mask_truncated: bool = False
    """A response that was cut off counts in its group's baseline, but not in the loss."""

    loss: Text = "clipped"
    """`clipped` is PPO's. `cispo` clips the weight and keeps every gradient. Or `likelihood`, `distill`, or yours."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` takes the geometric mean of its tokens' ratios."""
    clip_low: Share = 0.2
    """The ratio to the old policy is clipped below at 1 less this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """With a negative advantage, the ratio is also clipped at this."""
    aggregation: Literal["token_mean", "sequence_mean", "fixed_length"] = "token_mean"
    """A sequence's sum is divided by the update's mean length, by its own, or by `generation.max_new_tokens`."""
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus."""
    distill_top_k: Count = 32
    """The teacher's likeliest tokens, at each place. All the others count as one."""
    distill_kl: Literal["reverse", "forward"] = "reverse"
    """`reverse` is the mean over the policy's distribution, and `forward` over the teacher's."""

    old_policy: Literal["trainer", "generator"] = "trainer"
    """Whose log-probs the ratio starts from. With `generator`, every importance weight is 1."""
    importance: Literal["truncate", "mask", "none"] = "truncate"
    """A token's weight is its old probability over the generator's. Outside the bounds, it is clamped, or is 0."""
    importance_level: Literal["token", "sequence", "geometric"] = "token"
    """A token's own weight, the product over its sequence, or their geometric mean."""
    importance_min: NonNegative = 0.0
    """The weight's lower bound."""
    importance_max: Positive | None = 2.0
    """The weight's upper bound."""
    outlier_error: Annotated[float, Field(gt=1)] | None = 2.0
    """A sequence is masked if its own `token_mult_prob_error` is above this, on the tokens that are not stale."""
    max_outlier_share: Share = 0.5
    """The run stops if more of the sequences that a step trains on are masked for that."""

    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the initial model. At 0, no reference model is kept."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where it applies."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d the log-prob less the reference's: d, d² / 2, or exp(−d) + d − 1."""
    kl_gradient: Literal["plain", "score_function"] = "plain"
    """`score_function` adds the part that comes from sampling the token, as NeMo-RL does."""
    kl_input_clamp: Positive | None = None
    """A bound on the size of d."""
    kl_output_clamp: Positive | None = None
    """A bound on the size of each token's estimate."""

    @property
    def kl_in_loss(self) -> float:
        return self.kl_coef if self.kl_in == "loss" else 0.0

    @property
    def kl_in_reward(self) -> float:
        return self.kl_coef if self.kl_in == "reward" else 0.0

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        preset = PRESETS.get(str(values.get("name")), {})  # a wrong name is refused later, with the right ones
        return preset | values

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key, names in BUILT_IN.items():
            value = getattr(self, key)
            is_plugin = ":" in value
            if value not in names and not is_plugin:
                choices = " or ".join((*names, "my_file.py:function"))
                raise ValueError(f"algorithm.{key} must be {choices}, not {value}.{nearest(value, names)}")
        if self.importance_max is not None and self.importance_min > self.importance_max:
            raise ValueError(f"algorithm.importance_min must be at most importance_max, {self.importance_max}.")

        if self.advantage == "none" and self.kl_in_reward:
            raise ValueError("algorithm.advantage is none, but the reward needs one.")
        if self.advantage == "none" and self.loss in SURROGATES:
            raise ValueError("algorithm.advantage is none, but the loss needs one.")
        if self.advantage != "none" and self.loss in IMITATIONS:
            raise ValueError(f"algorithm.advantage must be none: the loss {self.loss} reads none.")

        if self.advantage != "gae":
            self._refuse_changes(CRITIC_KEYS, needs="a critic, as in algorithm.name=ppo")
        if self.loss != "distill":
            self._refuse_changes(TEACHER_KEYS, needs="a teacher, as in algorithm.name=distill")
        if self.advantage == "none":
            self._refuse_changes(ADVANTAGE_KEYS, needs="an advantage")
        return self

    def _refuse_changes(self, keys: set[str], needs: str) -> None:
        changed = sorted(self.model_dump(include=keys, exclude_defaults=True))
        if changed:
            raise ValueError(f"algorithm.{changed[0]} needs {needs}.")
