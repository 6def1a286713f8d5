import pytest
import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.errors import InputError


@pytest.fixture
def batch():
    batch = Batch.from_sequences([[1, 2], [3], [4, 5, 6]], [[7], [], [8, 9]], groups=[5, 2, 5])
    return batch.with_token_fields(value=torch.tensor([1.0, 2, 4])).with_sequence_fields(name=torch.arange(3))


def test_selecting_keeps_each_field_with_its_sequence(batch):
    chosen = batch.select(torch.tensor([2, 1]))
    assert chosen.tokens.tolist() == [4, 5, 6, 8, 9, 3]
    assert (chosen["value"].tolist(), chosen["name"].tolist(), chosen.response_lengths.tolist()) == (
        [2, 4],
        [2, 1],
        [2, 0],
    )


def test_values_move_between_tokens_and_sequences(batch):
    assert batch.mean_by_sequence(batch["value"]).tolist() == [1, 0, 3]
    assert batch.spread(batch["name"]).tolist() == [0, 2, 2]


def test_a_split_keeps_groups_whole(batch):
    assert [part["name"].tolist() for part in batch.split_groups(3)] == [[1], [0, 2]]


def test_misshapen_input_is_refused(batch):
    with pytest.raises(InputError, match="3 response tokens"):
        batch.with_token_fields(short=torch.ones(2))
    with pytest.raises(InputError, match="Every prompt needs a token"):
        Batch.from_sequences([[]], [[1]])
    with pytest.raises(KeyError, match="Did you mean value"):
        batch["values"]
