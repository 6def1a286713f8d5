"""A model's first multi-token prediction layer, which drafts the token after next.

Megatron has such layers too, but its loss needs whole logits, and it finds the next token by rolling a pack, which a
shared prompt would break.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from megatron.bridge.models.conversion.param_mapping import ReplicatedMapping
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from nemo_rl_mg.models.families import MtpNames
from nemo_rl_mg.models.portable.linear import DuplicatedLinear
from nemo_rl_mg.models.portable.norms import RMSNorm

PREFIX = "draft."  # of its parameters' names in a chunk. Megatron would take "mtp" for its own layers.
DECODER_LAYERS = "decoder.layers.*."


class MtpLayer(MegatronModule):
    def __init__(self, chunk: Any, names: MtpNames) -> None:
        """`chunk` is the last pipeline stage, whose own layers' specs it takes."""
        config: TransformerConfig = chunk.config
        super().__init__(config)
        self.tp_group = chunk.pg_collection.tp
        self.embedding_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.hidden_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.projection = DuplicatedLinear(2 * config.hidden_size, config.hidden_size, config, bias=False)
        options = {"config": config, "pg_collection": chunk.pg_collection, "add_layer_offset": False}
        # The bridge orders parameters by the number after "layers", which must be the same on every expert rank.
        self.layers: Any = nn.ModuleList(
            build_module(_spec_of(chunk, kind), layer_number=number, **options)
            for number, kind in enumerate(names.kinds, 1)
        )
        self.final_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        for parameter in self.parameters():
            vars(parameter)["grad_norm_group"] = "mtp"  # which keeps it out of the norm that clips the policy's

    def forward(self, next_embeddings: Tensor, hidden: Tensor, **layer_inputs: Any) -> Tensor:
        """Both are [T / TP, B, H], as is the result. `hidden` is the policy's, after its final norm."""
        hidden, _ = self.projection(torch.cat([self.embedding_norm(next_embeddings), self.hidden_norm(hidden)], 2))
        for block in self.layers:
            hidden, _ = block(hidden, **layer_inputs)
        return self.final_norm(hidden)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None) -> Any:
        """Megatron does not look into a list of modules, and would take their slices for whole tensors."""
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for index, block in enumerate(self.layers):
            state |= block.sharded_state_dict(f"{prefix}layers.{index}.", sharded_offsets, metadata)
        return state


def _spec_of(chunk: Any, kind: str) -> Any:
    if kind == "last":
        return chunk.decoder.submodules.layer_specs[-1]
    return getattr(chunk.hybrid_stack_spec.submodules, f"{kind}_layer")


def mtp_mappings(names: MtpNames, mappings: list[Any]) -> Iterator[Any]:
    """Its blocks are named as the model's own layers are, so each of those `mappings` gives one for each block."""
    for part in ("embedding_norm", "hidden_norm", "projection", "final_norm"):
        yield ReplicatedMapping(f"{PREFIX}{part}.weight", f"{getattr(names, part)}.weight")
    for index, block in enumerate(names.blocks):
        for mapping in mappings:
            if mapping.megatron_param.startswith(DECODER_LAYERS):
                yield _of_block(mapping, f"{PREFIX}layers.{index}.", block)


def _of_block(mapping: Any, megatron_prefix: str, block: str) -> Any:
    def in_block(name: str) -> str:
        _, rest = name.split(".layers.*.", 1)
        return f"{block}.{rest}"

    moved = copy(mapping)
    moved.megatron_param = mapping.megatron_param.replace(DECODER_LAYERS, megatron_prefix)
    if isinstance(mapping.hf_param, dict):
        moved.hf_param = {key: in_block(name) for key, name in mapping.hf_param.items()}
    else:
        moved.hf_param = in_block(mapping.hf_param)
    return moved.resolve(("*",) * moved.megatron_param.count("*"))  # a new one, whose inner mappings have the names too
