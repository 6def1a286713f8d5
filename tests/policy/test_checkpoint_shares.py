"""Each rank writes and reads only its share, of the same whole tensors that format 1 has always had."""

import itertools
import math

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata
from torch.distributed.checkpoint import load as torch_load

from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.policy import manifest
from tests.conftest import ROOT
from tests.policy.test_checkpoints import save
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, on_ranks, recipe_for

STORED_MODEL = ROOT / "tests/data/format-1/model"
STORED = ROOT / "tests/data/format-1/run/checkpoints/step_000002/policy"
VOCABULARY = 101

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def whole_tensors(folder):
    """By torch's own reader, and without the vocabulary's padding."""
    contents = FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.full(stored.size, math.nan, dtype=stored.properties.dtype)
        for key, stored in contents.items()
        if isinstance(stored, TensorStorageMetadata)
    }
    torch_load(tensors, checkpoint_id=folder, no_dist=True)
    padded = ("word_embeddings.weight", "output_layer.weight")
    return {key: tensor[:VOCABULARY] if key.endswith(padded) else tensor for key, tensor in tensors.items()}


def test_the_boxes_of_any_stretch_hold_just_its_elements_in_order():
    def check():
        from nemo_rl_mg.policy.shares import boxes

        for shape in [(), (5,), (4, 3), (3, 1, 4), (2, 3, 2)]:
            numbers = torch.arange(math.prod(shape)).view(shape)
            for start, stop in itertools.combinations_with_replacement(range(numbers.numel() + 1), 2):
                found = []
                for corner, sizes in boxes(shape, start, stop):
                    region = tuple(slice(low, low + size) for low, size in zip(corner, sizes, strict=True))
                    found += numbers[region].flatten().tolist()
                assert found == list(range(start, stop))
                assert len(list(boxes(shape, start, stop))) <= max(1, 2 * len(shape) - 1)

    run_ranks(1, check)


@pytest.mark.parametrize(
    "layout",
    [
        "data=3",
        pytest.param("data=3 fully_sharded=true", marks=pytest.mark.slow),
        pytest.param("data=2 tensor=2 expert=2 overlap_communication=false", marks=pytest.mark.slow),
        pytest.param("context=2 pipeline=2 optimizer.on_host=true", marks=pytest.mark.slow),
    ],
)
def test_a_released_checkpoint_is_saved_again_bit_for_bit_and_the_released_reader_opens_that(tmp_path, layout):
    def load_and_save(rank):
        from megatron.core import dist_checkpointing

        from nemo_rl_mg.policy import chunk_reader

        chunk_reader.BLOCK_BYTES = 256  # so that chunks are read in many blocks
        rank.worker.load(STORED)
        save(rank, tmp_path)
        dist_checkpointing.load({}, str(tmp_path))  # Megatron's checks of the format

    on_ranks(recipe_for(STORED_MODEL, layout), load_and_save)
    torch.testing.assert_close(whole_tensors(tmp_path), whole_tensors(STORED), rtol=0, atol=0)
    manifest.verify(tmp_path)


@pytest.mark.parametrize("layout", ["data=3", "data=3 fully_sharded=true"])
def test_each_rank_writes_its_share_and_reads_no_more_of_another_layouts_files(small_model, tmp_path, layout):
    from benchmarks.checkpoint_memory import cost_of

    # With these sizes, DDP's shares end inside rows.
    model = small_model("llama", hidden_size=252, intermediate_size=1021, num_hidden_layers=2)
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    on_ranks(recipe_for(model), lambda rank: (rank.update(oracle.random_batch()), save(rank, whole)))

    def bytes_read(recipe):
        rank = Rank(recipe)
        cost = cost_of(lambda: rank.worker.load(whole))
        save(rank, shared)
        return cost.bytes_read

    read = run_ranks(3, bytes_read, recipe_for(model, layout))
    torch.testing.assert_close(whole_tensors(shared), whole_tensors(whole), rtol=0, atol=0)
    written = [file.stat().st_size for file in shared.glob("*.distcp")]
    share = (whole / "__0_0.distcp").stat().st_size / 3
    assert written == pytest.approx([share] * 3, rel=0.05)
    assert read == pytest.approx([share] * 3, rel=0.25)  # with the index, and each chunk's header


def test_a_share_that_no_rank_wrote_fails_the_save(small_model, tmp_path):
    def save_without_one(rank):
        share = rank.worker.optimizer.checkpoint_share()
        if torch.distributed.get_rank() == 1:
            share["shares"] = [one for one in share["shares"] if one.key != "decoder.layers.mlp.linear_fc2.weight"]
        rank.worker.optimizer.checkpoint_share = lambda: share
        save(rank, tmp_path)

    with pytest.raises(RunError, match=r"wrote \d+ elements of decoder.layers.mlp.linear_fc2.weight"):
        on_ranks(recipe_for(small_model("llama"), "data=2"), save_without_one)
    assert not (tmp_path / manifest.NAME).exists()


def test_a_checkpoint_of_other_tensors_is_refused_by_ones_name(small_model):
    with pytest.raises(InputError, match=r"weight has the shape \[.*16\], and this model's"):
        on_ranks(recipe_for(small_model("nemotron_h_moe")), lambda rank: rank.worker.load(STORED))
    with pytest.raises(InputError, match=r"has no .*adapter"):
        on_ranks(recipe_for(STORED_MODEL, "", "model.lora.rank=2"), lambda rank: rank.worker.load(STORED))
