"""Quantised copies of a small model, each with a twin that has the same values in float32."""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests.support import oracle

BLOCK = (24, 16)  # which divides few of the sizes
INT4_GROUP = 16


def _is_projection(name):
    return name.endswith(("_proj.weight", "_proj", "w1.weight", "w2.weight", "w3.weight")) and ".layers." in name


def _as_fp8(tensor, scales):
    values = (tensor / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, values.float() * scales


def block_fp8(name, tensor):
    """As DeepSeek, Kimi K2, MiniMax and Qwen publish."""
    *stack, rows, columns = tensor.shape
    scales = (1 + torch.rand(*stack, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))) / 500
    each = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)[..., :rows, :columns]
    values, twin = _as_fp8(tensor, each)
    return {name: values, f"{name}_scale_inv": scales}, twin


def tensor_fp8(name, tensor):
    """As ModelOpt writes Nemotron-3."""
    scale = tensor.abs().max() / 448
    values, twin = _as_fp8(tensor, scale)
    return {name: values, f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.tensor(0.5)}, twin


def row_fp8(name, tensor):
    scales = tensor.abs().amax(1, keepdim=True) / 448
    values, twin = _as_fp8(tensor, scales)
    return {name: values, f"{name}_scale": scales}, twin


def mxfp4(name, tensor):
    """Random bits, which `transformers` reads for the twin."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if ".experts." not in name:
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def int4(name, tensor):
    """Packed by compressed-tensors itself, as Kimi K2.5 is."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    if ".experts." not in name:
        return {name: tensor}, tensor
    scales = (tensor.unflatten(1, (-1, INT4_GROUP)).abs().amax(2) / 7).bfloat16()
    each = scales.repeat_interleave(INT4_GROUP, 1)
    values = (tensor / each).round().clamp(-8, 7).to(torch.int8)
    stored = {"packed": pack_to_int32(values, 4), "scale": scales, "shape": torch.tensor(tensor.shape)}
    return {f"{name}_{key}": value for key, value in stored.items()}, (values * each).float()


def _compressed(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


# How a tensor is stored, and the config's `quantization_config`.
FORMATS = {
    "block FP8": (block_fp8, {"quant_method": "fp8", "weight_block_size": list(BLOCK)}),
    "tensor FP8": (tensor_fp8, None),
    "row FP8": (row_fp8, _compressed(type="float", num_bits=8, strategy="channel")),
    "MXFP4": (mxfp4, {"quant_method": "mxfp4"}),
    "INT4": (int4, _compressed(type="int", num_bits=4, symmetric=True, group_size=INT4_GROUP)),
}


def rewritten(source, folder, tensors, **config_changes):
    """A copy of a folder, with these tensors. Neighbours are in different files, as a weight and its scales may be."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def quantised_and_twin(source, folder, format_name):
    quantise, quantisation = FORMATS[format_name]
    stored, twin = {}, {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, tensor in oracle.read_weights(source).items():
            is_quantised = _is_projection(name.replace(".blocks.", ".layers.")) and "vis" not in name
            parts, twin[name] = quantise(name, tensor) if is_quantised else ({name: tensor}, tensor)
            stored |= parts
    assert len(stored) > len(twin)
    declared = {"quantization_config": quantisation} if quantisation else {}
    return rewritten(source, folder / "quantised", stored, **declared), rewritten(source, folder / "twin", twin)
