"""Writes a model as a Hugging Face folder. The ranks share out its files, and each gets the slices of its own."""

import json
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.folder import StoredTensor, stored_tensors
from nemo_rl_mg.models.held_weights import HeldWeights
from nemo_rl_mg.models.shard_file import ShardFile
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

    files: dict[str, Tensors]  # by the file's name
    untrained: dict[str, StoredTensor]  # those of their tensors that are copied from the source
    schedule: Schedule
    wire_name: str


def write_folder(folder: Path, weights: HeldWeights, source: Path, recipe: ResolvedRecipe) -> None:
    """Fill an empty folder with the `source` model, with these weights in place of its own. Every rank must call it."""
    is_first = dist.get_rank() == 0
    piece_bytes = recipe.generation.bucket_bytes // PIECES_PER_BUCKET
    holdings: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(weights.holdings(), holdings if is_first else None)
    shares = _share_out(holdings, source, piece_bytes) if is_first else None
    received: list[Any] = [None]
    dist.scatter_object_list(received, shares)

    _write_share(folder, received[0], weights, torch.device(recipe.cluster.device), piece_bytes)
    if shares:
        _write_index(folder, shares)
        _copy_side_files(folder, source)
        _write_config(folder, source, recipe.model.dtype)


def _share_out(holdings: list[Holdings], source: Path, piece_bytes: int) -> list[_Share]:
    trained = all_tensors(holdings)
    # If the head is not among the weights, the source's is a copy of the embedding that is now out of date.
    replaced = {*trained, "lm_head.weight"}
    untrained = {name: stored for name, stored in stored_tensors(source).items() if name not in replaced}
    tensors = trained | {name: TensorInfo(stored.shape, stored.dtype) for name, stored in untrained.items()}
    files_by_rank = _deal_files(_split_into_files(tensors), holdings)

    names_by_rank = [[name for of_file in files.values() for name in of_file] for files in files_by_rank]
    chains = []
    for rank, names in enumerate(names_by_rank):
        needs = [need for name in names if name in trained for need in _in_pieces(name, trained[name], piece_bytes)]
        chains.append(Chain([rank], needs))
    plan = make_plan(holdings, chains, piece_bytes)

    wire_name = secrets.token_hex()
    return [
        _Share(files, {name: untrained[name] for name in names if name in untrained}, schedule, wire_name)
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


def _deal_files(files: dict[str, Tensors], holdings: list[Holdings]) -> list[dict[str, Tensors]]:
    """Each goes to a rank that has the fewest so far, and of those to the one that holds most of it."""
    file_of = {name: file for file, tensors in files.items() for name in tensors}
    held: Counter[tuple[str, int]] = Counter()  # elements, by file and rank
    for rank, of_rank in enumerate(holdings):
        for name, box in of_rank.slices:
            held[file_of[name], rank] += box.size

    by_rank: list[dict[str, Tensors]] = [{} for _ in holdings]
    for file, tensors in files.items():
        writer = min(range(len(holdings)), key=lambda rank: (len(by_rank[rank]), -held[file, rank]))
        by_rank[writer][file] = tensors
    return by_rank


def _in_pieces(name: str, info: TensorInfo, piece_bytes: int) -> list[Need]:
    whole = Box.whole(info.shape)
    return [[Slice(name, box)] for box in whole.split(whole.right * info.dtype.itemsize, piece_bytes)]


def _write_share(folder: Path, share: _Share, weights: HeldWeights, device: torch.device, piece_bytes: int) -> None:
    store = dist.PrefixStore(share.wire_name, dist.distributed_c10d._get_default_store())
    with closing(Wire(store, dist.get_rank(), dist.get_world_size(), device)) as wire:
        pieces = _arriving_pieces(Exchange(share.schedule, wire), weights)
        failure = None
        try:
            _write_files(folder, share, pieces, piece_bytes)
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


def _write_files(folder: Path, share: _Share, pieces: Iterator[Received], piece_bytes: int) -> None:
    file_of: dict[str, ShardFile] = {}
    for file_name, tensors in share.files.items():
        file_of |= dict.fromkeys(tensors, ShardFile(folder / file_name, tensors))
    for name, _, matrices in pieces:
        for box, matrix in matrices.items():
            file_of[name].write(name, box.top, matrix)
    for name, stored in share.untrained.items():
        for box in Box.whole(stored.shape).split(stored.row_bytes, piece_bytes):
            with safe_open(stored.file, "pt") as source:
                whole = source.get_tensor(name)
                file_of[name].write(name, box.top, box.of(whole.view(matrix_shape(stored.shape))))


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


def _write_config(folder: Path, source: Path, dtype: str) -> None:
    config = json.loads((source / "config.json").read_bytes())
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config]  # the second is its older name
    for key in dtype_keys or ["dtype"]:
        config[key] = dtype
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
