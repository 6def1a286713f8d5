"""The packages of the `gpu` extra, which may each be there or not. Megatron uses whichever import."""

import sys
import types


def import_mamba() -> None:
    sys.modules.setdefault("selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    import causal_conv1d  # noqa: F401
    import mamba_ssm  # noqa: F401
