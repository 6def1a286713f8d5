"""All that is known of each tested architecture. Each module here holds one `FAMILY`.

A module imports Megatron and the bridge only inside its functions, since the driver and the engines read it too.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nemo_rl_mg.models.shape import Shape, transformer_shape
from nemo_rl_mg.models.stacks import STACKS, Stacks

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Config = dict[str, Any]  # a config.json, or its text model's part
Weights = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Small:
    """The most that keys of config.json may be in a rehearsal. All allow two ranks of every kind."""

    counts: dict[str, int] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)  # of MLPs
    head_sizes: dict[str, int] = field(default_factory=dict)  # which stay as they are on a real GPU
    derived: tuple[str, ...] = ()  # keys that are left out, for `transformers` to work out again

    def __or__(self, other: "Small") -> "Small":
        return Small(
            self.counts | other.counts,
            self.widths | other.widths,
            self.head_sizes | other.head_sizes,
            self.derived + other.derived,
        )


@dataclass(frozen=True)
class MtpNames:
    """The plain names of the modules of a model's first multi-token prediction layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    blocks: tuple[str, ...]
    final_norm: str
    kinds: tuple[str, ...] = ("last",)  # of the blocks: as the model's last layer, or a hybrid's attention, moe or mlp
    copies: dict[str, str] = field(default_factory=dict)  # tensors that repeat the policy's, and which those are

    def has(self, name: str) -> bool:
        modules = self.embedding_norm, self.hidden_norm, self.projection, self.final_norm, *self.blocks
        return name.startswith(tuple(f"{module}." for module in modules)) and name not in self.copies


@dataclass(frozen=True)
class Family:
    model_types: dict[str, str]
    """Each `model_type` that it is published with, and that of its text model in `transformers`."""
    shape: Callable[[Config], Shape] = transformer_shape
    allows: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that keys of config.json may have, besides null."""
    has_windows: bool = False
    """`transformers` heeds its `sliding_window`."""
    small: Small = field(default_factory=Small)
    is_tested: bool = True

    # Its tensors. Their plain names are those of the published text model, with a tensor for each expert.
    renames: dict[str, str] = field(default_factory=dict)
    """From a stored name to the plain one: regular expressions and their replacements, in this order."""
    stacks: Stacks = field(default_factory=lambda: STACKS)
    """The tensors that hold all the experts of a layer, by the last part of their names."""
    has_transposed_stacks: bool = False
    """An expert in them is [inputs, outputs]."""
    towers: tuple[str, ...] = ()
    """How the stored names start of the tensors that are no part of the text model. They are exported as they came."""
    module_names: dict[str, str] = field(default_factory=dict)
    """Parts of plain names, and what `transformers` calls them once it has loaded the model. PEFT needs those."""
    mtp: Callable[[Config], MtpNames] | None = None

    # The trainer.
    for_bridge: Config = field(default_factory=dict)
    """What the bridge's copy of the config gets. With `architectures`, it takes the family for another."""
    mappings: Callable[[], list[Any]] = list
    """From Megatron's parameters to plain names, where the bridge's mappings lack one or have it otherwise."""
    megatron: Callable[["PreTrainedConfig"], dict[str, Any]] = lambda config: {}
    """Megatron options that the bridge leaves out."""
    attention_parts: Callable[["PreTrainedConfig"], dict[str, Any]] = lambda config: {}
    """Modules in the place of Megatron's, by their field in the spec of an attention layer."""
    runs_on_transformer_engine: bool = True
    has_grouped_experts_only: bool = False
    """With Transformer Engine's layers, whatever the options say. Those can't take adapters."""

    # The engines.
    has_plain_attention: bool = True
    """Causal, and nothing more. The `transformers` engine can then hold a prompt's keys once for all its samples."""
    has_embeddings_on_every_engine_stage: bool = False
    """vLLM's model builds the embedding and the output layer on every pipeline stage, though it uses each on one."""
    for_vllm: Callable[[Config], Config] = lambda config: {}
    """What `transformers` takes for granted, and vLLM must find in the config."""
    vllm_allows: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """As `allows`, where vLLM's model takes fewer values than the trainer's."""
    vllm_has_windows_by_layer: bool = False
    load_into_vllm: Callable[[Any, Weights], Weights] = lambda model, weights: weights
    """Loads the plain tensors that vLLM's model does not know, and passes on the others."""


UNTESTED = Family({}, is_tested=False, has_plain_attention=False)


def family_of(config: Config) -> Family:
    return _by_model_type().get(str(config.get("model_type")), UNTESTED)


def tested_families() -> list[str]:
    """Their values of `model_type`."""
    return sorted(_by_model_type())


@cache
def _by_model_type() -> dict[str, Family]:
    families = [
        importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
    ]
    return {model_type: family for family in families for model_type in family.model_types}
