"""The module `transformer_engine_torch`: its enumerations, and the kernels that training in bfloat16 calls."""

from enum import IntEnum
from typing import Any

from nemo_rl_mg.compat.simulated_gpu.transformer_engine import fused_attention, layers, optimizer

# Transformer Engine checks these two against lists of its own.
DATA_TYPES = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
DType: Any = IntEnum("DType", [f"k{name}" for name in DATA_TYPES.split()])  # type: ignore[misc]

OPEN_ENUMERATIONS = (
    "NVTE_Bias_Type NVTE_Mask_Type NVTE_Softmax_Type NVTE_QKV_Format NVTE_QKV_Layout NVTEScalingMode "
    "NVTERoutingMapFormat NVTEQBHistogramMode CommOverlapType FP8FwdTensors FP8BwdTensors"
)


class _Member(int):
    name: str


class _AnyMember(type):
    """An enumeration that has whatever members are asked of it."""

    def __getattr__(cls, name: str) -> _Member:
        if not name[0].isupper():
            raise AttributeError(name)
        member = _Member(len(vars(cls)))
        member.name = name
        setattr(cls, name, member)
        return member


def missing(name: str) -> type:
    """Can be imported, and named in an annotation. Calling it is an error."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: object, **options: object) -> None:
        raise NotImplementedError(f"The simulated GPU has no stand-in for Transformer Engine's {name}.")

    return type(name, (), {"__init__": refuse})


def contents() -> dict[str, Any]:
    enumerations = {name: _AnyMember(name, (int,), {}) for name in OPEN_ENUMERATIONS.split()}
    kernels = {kernel.__name__: kernel for module in (layers, optimizer, fused_attention) for kernel in module.KERNELS}
    facts = {
        "DType": DType,
        "NVTE_Fused_Attn_Backend": fused_attention.Backend,
        "get_cublasLt_version": lambda: 130501,
        "get_cudnn_version": lambda: 92000,
        "get_num_cublas_streams": lambda: 1,
        "__getattr__": missing,
    }
    # These are looked up beside their RMS twins, after a `from ... import *`.
    unused = {name: missing(name) for name in ("layernorm_fwd", "layernorm_bwd")}
    return enumerations | kernels | facts | unused
