"""Runs the bridge's mappings on one rank alone. The bridge says where a rank's slice goes only for the simplest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

WHOLE_MODEL_METHODS = (
    "load_weights_hf_to_megatron",
    "stream_weights_megatron_to_hf",
    "_stream_weight_events_megatron_to_hf",
)


def follows_its_mappings(bridge: MegatronModelBridge) -> bool:
    """A few families import or export the whole model in a way of their own."""
    return all(getattr(type(bridge), name) is getattr(MegatronModelBridge, name) for name in WHOLE_MODEL_METHODS)


@contextmanager
def without_collectives(of_other_rank: Callable[[Any], Any]) -> Iterator[None]:
    """An export then has only this rank's layers and experts. `of_other_rank(own)` stands for a peer's slice."""

    def gather_from_tp_ranks(mapping: MegatronParamMapping, tensor: Any) -> list[Any]:
        return [tensor if rank == mapping.tp_rank else of_other_rank(tensor) for rank in range(mapping.tp_size)]

    def gather_from_ep_ranks(mapping: MegatronParamMapping, tensor: Any, module: Any, name: str) -> dict[str, Any]:
        return {name: tensor}

    gathers = {"gather_from_tp_ranks": gather_from_tp_ranks, "gather_from_ep_ranks": gather_from_ep_ranks}
    with MegatronParamMapping.skip_pp_broadcast(), patch.multiple(MegatronParamMapping, **gathers):  # type: ignore[call-overload]
        yield
