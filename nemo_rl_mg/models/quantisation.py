"""The weights of a quantised folder. Each is several stored tensors, and is read as the values that they stand for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat.bridge import quantization_utils
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.folder import StoredTensor

KNOWN = "FP8, MXFP4, and the symmetric INT4 of compressed-tensors"
DEFAULT_FP8_BLOCK = (128, 128)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INT4_IN_A_WORD = 8
# What an engine would quantise activations and its cache with, and the shape that INT4's packing makes plain anyway.
UNUSED_ENDINGS = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".weight_shape")

Block = tuple[int, int]  # the rows and columns that share a scale


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype  # that an export copies it in
    stored_names: tuple[str, ...]
    # From a slice of its first dimension and its stored tensors, the values there. None if it is stored as it is.
    dequantise: Callable[[slice, Tensor, Tensor], Tensor] | None = None


def check_quantisation(quantisation: dict[str, Any]) -> None:
    """By a config's `quantization_config`, before any weight is downloaded."""
    method = quantisation.get("quant_method")
    if not quantisation or method in ("fp8", "mxfp4"):
        return
    if method == "modelopt":
        method = quantisation.get("quant_algo", method)
        if method == "FP8":
            return
    schemes = _schemes(quantisation)
    if method == "compressed-tensors" and all(map(_is_known_scheme, schemes)):
        return
    raise InputError(
        f"model.name: its weights are quantised in a way that can't be read ({method}). {KNOWN} can. "
        "Name the model that it was made from."
    )


def weights_of(stored: Mapping[str, StoredTensor], quantisation: dict[str, Any]) -> dict[str, Weight]:
    """By the names that they would have if they were not quantised.

    The tensors show their format. A config can't be trusted to: ModelOpt declares its own in another file.
    """
    block = _fp8_block(quantisation)
    quantised = {}
    for name in stored:
        if found := _quantised_weight(name, stored, block):
            plain_name, weight = found
            quantised[name] = plain_name, weight
    parts = {part for _, weight in quantised.values() for part in weight.stored_names}

    weights = {}
    for name, tensor in stored.items():
        if name in quantised:
            plain_name, weight = quantised[name]
            weights[plain_name] = weight
        elif name not in parts and not (quantised and name.endswith(UNUSED_ENDINGS)):
            _refuse_unless_plain(name, tensor)
            weights[name] = Weight(tensor.shape, tensor.dtype, (name,))
    return weights


def _schemes(quantisation: dict[str, Any]) -> list[dict[str, Any]]:
    """How compressed-tensors has quantised each group of weights."""
    groups = quantisation.get("config_groups") or {}
    return [group["weights"] for group in groups.values() if group.get("weights")]


def _is_known_scheme(scheme: dict[str, Any]) -> bool:
    is_in_order = scheme.get("actorder") not in ("group", "dynamic", True)
    kind = scheme.get("type"), scheme.get("num_bits")
    return kind in (("int", 4), ("float", 8)) and scheme.get("symmetric", True) and is_in_order


def _fp8_block(quantisation: dict[str, Any]) -> Block:
    declared = [quantisation.get("weight_block_size"), *(one.get("block_structure") for one in _schemes(quantisation))]
    rows, columns = next(filter(None, declared), DEFAULT_FP8_BLOCK)
    return rows, columns


def _quantised_weight(name: str, stored: Mapping[str, StoredTensor], block: Block) -> tuple[str, Weight] | None:
    """The weight whose quantised values are in this tensor, if any."""
    shape = stored[name].shape
    dtype = stored[name].dtype
    if dtype in FP8:
        for scales in (f"{name}_scale_inv", f"{name}_scale"):  # both multiply
            if scales in stored and stored[scales].dtype.is_floating_point:
                _check_fp8_scales(name, shape, stored[scales].shape, block)
                return name, Weight(shape, torch.bfloat16, (name, scales), partial(_from_fp8, block))

    base, _, ending = name.rpartition("_")
    if ending == "blocks" and dtype == torch.uint8 and f"{base}_scales" in stored:
        experts, outputs, groups, group_bytes = shape
        inputs = groups * group_bytes * 2
        return base, Weight((experts, inputs, outputs), torch.bfloat16, (name, f"{base}_scales"), _from_mxfp4)
    if ending == "packed" and dtype == torch.int32 and f"{base}_scale" in stored:
        outputs, words = shape
        return base, Weight((outputs, words * INT4_IN_A_WORD), torch.bfloat16, (name, f"{base}_scale"), _from_int4)
    return None


def _refuse_unless_plain(name: str, tensor: StoredTensor) -> None:
    is_quantised = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
    if is_quantised and "weight" in name:
        raise InputError(
            f"model.name: the weight {name} is stored as {tensor.dtype}, without scales of a format that can be read. "
            f"{KNOWN} can."
        )


def _check_fp8_scales(name: str, shape: tuple[int, ...], scales: tuple[int, ...], block: Block) -> None:
    *stack, rows, columns = shape
    by_block = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    by_row = (*stack, rows, 1)
    by_matrix = (*stack, 1, 1)
    if math.prod(scales) > 1 and scales not in (by_block, by_row, by_matrix):
        raise InputError(
            f"model.name: the weight {name} has scales of the shape {list(scales)}, but blocks of "
            f"{block[0]} × {block[1]} make that {list(by_block)}."
        )


def _from_fp8(block: Block, part: slice, values: Tensor, scales: Tensor) -> Tensor:
    """There is a scale for each block, for each row, or for a whole matrix."""
    if scales.numel() == 1 or scales.shape[-2:] in ((values.shape[-2], 1), (1, 1)):
        return values[part].float() * scales.expand(values.shape)[part].float()
    dequantise = partial(quantization_utils().dequantize_fp8_scale_inv, block_size=block)
    if values.ndim > 2:  # a stack of experts
        return dequantise(values[part], scales[part])

    # Whole blocks are read. With blocks of 128, rows 100:300 are in blocks 0:3, which are rows 0:384.
    block_rows, _ = block
    first_block = part.start // block_rows
    end_block = math.ceil(part.stop / block_rows)
    first_row = first_block * block_rows
    rows = dequantise(values[first_row : end_block * block_rows], scales[first_block:end_block])
    return rows[part.start - first_row : part.stop - first_row]


def _from_mxfp4(part: slice, blocks: Tensor, scales: Tensor) -> Tensor:
    """A stack of experts. Quantised, each is [outputs, inputs], and otherwise it is stored transposed."""
    return quantization_utils().dequantize_mxfp4(blocks[part], scales[part]).mT


def _from_int4(part: slice, packed: Tensor, scales: Tensor) -> Tensor:
    return quantization_utils().dequantize_int4(packed[part], scales.view(len(packed), -1)[part], None)
