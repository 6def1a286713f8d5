"""Writes a model as a Hugging Face folder. The ranks share out its files, and each gets the slices of its own."""

import json
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.files import writing
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.models.held_weights import HeldWeights
from nemo_rl_mg.models.names import View
from nemo_rl_mg.models.shard_file import ShardFile
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.models.tokenizer import write_named_tokenizer
from nemo_rl_mg.resharding.exchange import Exchange, unpack
from nemo_rl_mg.resharding.plan import Chain, Need, Schedule, make_plan
from nemo_rl_mg.resharding.slices import Box, Holdings, Received, Slice, TensorInfo, all_tensors, matrix_shape
from nemo_rl_mg.resharding.wire import Wire

SHARD_BYTES = 2 << 30
# A rank has two buffers in each direction, a slice that it has put together, and that slice's copy on the host.
# Together, and with what the allocator keeps of them, they are to stay within a bucket.
PIECES_PER_BUCKET = 10

Tensors = dict[str, TensorInfo]


@dataclass(frozen=True)
class _Share:
    """One rank's part of an export."""

    files: dict[str, Tensors]  # by the file's name, and then by the tensors' stored names
    untrained: list[str]  # those of their tensors that are copied from the source
    schedule: Schedule
    wire_name: str


def write_folder(folder: Path, weights: HeldWeights, source: Source, recipe: ResolvedRecipe) -> None:
    """Fill an empty folder with the `source` model, with these weights in place of its own. Every rank must call it.

    Its tensors keep their names and their layout, but none is quantised.
    """
    is_first = dist.get_rank() == 0
    piece_bytes = recipe.generation.bucket_bytes // PIECES_PER_BUCKET
    holdings: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(weights.holdings(), holdings if is_first else None)
    shares = _share_out(holdings, source, piece_bytes) if is_first else None
    received: list[Any] = [None]
    dist.scatter_object_list(received, shares)

    _write_share(folder, received[0], weights, source, torch.device(recipe.cluster.device), piece_bytes)
    if shares:
        with writing(folder):
            _write_index(folder, shares)
            _copy_side_files(folder, source.folder)
            write_named_tokenizer(folder, recipe)
            _write_config(folder, source.config, recipe.model.dtype)


def _share_out(holdings: list[Holdings], source: Source, piece_bytes: int) -> list[_Share]:
    trained = all_tensors(holdings)
    plain_names: dict[str, list[str]] = defaultdict(list)  # by their stored tensor, which may be a stack of many
    tensors: Tensors = {}
    for name, info in trained.items():
        stored_name = source.views[name].source
        plain_names[stored_name].append(name)
        tensors[stored_name] = TensorInfo(source.weights[stored_name].shape, info.dtype)
    for copy, original in source.mtp_copies.items():
        plain_names[copy].append(original)
        tensors[copy] = trained[original]
    for name, weight in source.weights.items():
        if name not in tensors and name != source.spare_head:
            tensors[name] = TensorInfo(weight.shape, weight.dtype)
    files_by_rank = _deal_files(_split_into_files(tensors), holdings, source)

    names_by_rank = [[name for of_file in files.values() for name in of_file] for files in files_by_rank]
    chains = []
    for rank, stored_names in enumerate(names_by_rank):
        names = dict.fromkeys(name for stored_name in stored_names for name in plain_names[stored_name])
        needs = [need for name in names for need in _in_pieces(name, trained[name], piece_bytes)]
        chains.append(Chain([rank], needs))
    plan = make_plan(holdings, chains, piece_bytes)

    wire_name = secrets.token_hex()
    return [
        _Share(files, [name for name in names if not plain_names[name]], schedule, wire_name)
        for files, names, schedule in zip(files_by_rank, names_by_rank, plan.schedules, strict=True)
    ]


def _split_into_files(tensors: Tensors) -> dict[str, Tensors]:
    files: list[Tensors] = [{}]
    size = 0
    for name, info in tensors.items():
        if files[-1] and size + info.nbytes > SHARD_BYTES:
            files.append({})
            size = 0
        files[-1][name] = info
        size += info.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}


def _deal_files(files: dict[str, Tensors], holdings: list[Holdings], source: Source) -> list[dict[str, Tensors]]:
    """Each goes to a rank that has the fewest so far, and of those to the one that holds most of it."""
    file_of = {name: file for file, tensors in files.items() for name in tensors}
    held: Counter[tuple[str, int]] = Counter()  # elements, by file and rank
    for rank, of_rank in enumerate(holdings):
        for name, box in of_rank.slices:
            held[file_of[source.views[name].source], rank] += box.size

    by_rank: list[dict[str, Tensors]] = [{} for _ in holdings]
    for file, tensors in files.items():
        writer = min(range(len(holdings)), key=lambda rank: (len(by_rank[rank]), -held[file, rank]))
        by_rank[writer][file] = tensors
    return by_rank


def _in_pieces(name: str, info: TensorInfo, piece_bytes: int) -> list[Need]:
    whole = Box.whole(info.shape)
    return [[Slice(name, box)] for box in whole.split(whole.right * info.dtype.itemsize, piece_bytes)]


def _write_share(
    folder: Path, share: _Share, weights: HeldWeights, source: Source, device: torch.device, piece_bytes: int
) -> None:
    store = dist.PrefixStore(share.wire_name, dist.distributed_c10d._get_default_store())
    with closing(Wire(store, dist.get_rank(), dist.get_world_size(), device)) as wire:
        pieces = _arriving_pieces(Exchange(share.schedule, wire), weights)
        failure = None
        try:
            _write_files(folder, share, pieces, source, piece_bytes)
        except OSError as error:
            failure = error
            for _ in pieces:  # the other ranks still wait for this one's slices
                pass
        dist.barrier()  # closing the wire would cut off what is still on its way to them
    if failure:
        raise RunError(f"Writing {folder} failed: {failure}") from failure


def _arriving_pieces(exchange: Exchange, weights: HeldWeights) -> Iterator[Received]:
    for index, data in exchange.run(weights.read):
        yield from unpack(exchange.schedule.buckets[index], data)


def _write_files(folder: Path, share: _Share, pieces: Iterator[Received], source: Source, piece_bytes: int) -> None:
    file_of: dict[str, ShardFile] = {}
    for file_name, tensors in share.files.items():
        file_of |= dict.fromkeys(tensors, ShardFile(folder / file_name, tensors))
    copy_of = {original: copy for copy, original in source.mtp_copies.items()}
    for name, _, matrices in pieces:
        views = [source.views[name]]
        if name in copy_of:
            views.append(views[0]._replace(source=copy_of[name]))
        for view in views:
            if view.source in file_of:  # or another rank writes it
                for box, matrix in matrices.items():
                    _write_piece(file_of[view.source], view, box, matrix)
    for name in share.untrained:
        weight = source.weights[name]
        whole = Box.whole(weight.shape)
        for box in whole.split(whole.right * weight.dtype.itemsize, piece_bytes):
            with source.reading() as reader:
                file_of[name].write(name, box.top, reader.stored(name, box))


def _write_piece(file: ShardFile, view: View, box: Box, matrix: Tensor) -> None:
    """Whole rows of a plain tensor."""
    if view.expert is None:
        file.write(view.source, box.top, matrix)
        return
    # In a stack they may lie between those of another projection, which is why the expert is read back first.
    with file.changing(view.source, view.expert) as expert:
        box.of(view.take(expert).view(matrix_shape(view.shape))).copy_(matrix)


def _write_index(folder: Path, shares: list[_Share]) -> None:
    files = dict(sorted(file for share in shares for file in share.files.items()))
    if len(files) == 1:  # a model of one file has none
        return
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    total_bytes = sum(info.nbytes for tensors in files.values() for info in tensors.values())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / hub.INDEX).write_text(json.dumps(index, indent=2))


def _copy_side_files(folder: Path, source: Path) -> None:
    """The tokenizer's and the like, and any code that the model comes with."""
    files = [source / name for name in hub.SIDE_FILES]
    files += source.glob("*.py")
    for file in files:
        if file.exists():
            shutil.copyfile(file, folder / file.name)


def _write_config(folder: Path, model_config: ModelConfig, dtype: str) -> None:
    config = _describing_plain_weights(model_config.whole, dtype)
    if "text_config" in config:
        config["text_config"] = _describing_plain_weights(config["text_config"], dtype)
    elif config["model_type"] != model_config.text["model_type"]:  # which `transformers` knows by another name
        config.pop("auto_map", None)
        config["model_type"] = model_config.text["model_type"]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _describing_plain_weights(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config]  # the second is its older name
    return config | dict.fromkeys(dtype_keys or ["dtype"], dtype)
