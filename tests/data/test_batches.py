"""Dividing a batch and joining it again."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelx.data.batch import Batch
from parallelx.data.splitting import join_batches, join_outputs, own_rows, split_batch
from parallelx.errors import UserError
from parallelx.parallel.training.model_loss import ModelLoss

IMAGES = SimpleNamespace(image_token_id=9)


def tokens(rows, length=3):
    return torch.arange(rows * length).view(rows, length)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(rows=st.integers(1, 9), ranks=st.integers(1, 4), count=st.integers(1, 4))
def test_every_row_counts_once_and_the_weights_add_up(rows, ranks, count):
    labels = tokens(rows).where(tokens(rows) % 4 != 1, -100)
    batch = Batch({"input_ids": tokens(rows), "labels": labels})
    divided = [split_batch(batch, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert all(
        each.own["input_ids"].equal(tokens(rows)[own_rows(rows, rank=rank, ranks=ranks)])
        for rank, each in enumerate(divided)
    )
    pieces = [piece for each in divided for piece in each.microbatches(count)]
    assert len(pieces) == ranks * count
    assert all(piece.batch.rows for piece in pieces)
    assert torch.cat([piece.batch["input_ids"] for piece in pieces if not piece.is_filler]).equal(tokens(rows))
    config = SimpleNamespace(get_text_config=lambda: None)
    loss = ModelLoss(SimpleNamespace(config=config), batch)
    assert sum(loss.weight(piece, batch.count) for piece in pieces) == pytest.approx(1)


def test_options_reach_every_piece_even_where_their_length_is_the_number_of_rows():
    options = {"cache_position": torch.arange(3), "scale": torch.tensor(2), "output_hidden_states": [0, 1, 2]}
    by_row = {"ids": ["a", "b", "c"], "position_ids": tokens(3).expand(4, 3, 3)}
    piece = Batch({"input_ids": tokens(3), "token_type_ids": tokens(1), **options, **by_row}).take(1, 2)
    assert all(piece[name] is value for name, value in options.items())
    assert (piece["ids"], piece["position_ids"].shape, piece["token_type_ids"].shape) == (["b"], (4, 1, 3), (1, 3))


@pytest.mark.parametrize("entry", [{"cu_seq_lens_q": torch.arange(4)}, {"margins": torch.ones(2)}, {"cache": object()}])
def test_a_batch_that_cannot_be_divided_runs_whole_on_the_first_rank(entry):
    batch = Batch({"input_ids": tokens(4), **entry})
    assert next(iter(entry)) in batch.indivisible
    first, second = (split_batch(batch, rank=rank, ranks=2).microbatches(2) for rank in (0, 1))
    assert [piece.is_filler for piece in first + second] == [False, True, True, True]
    for piece in first + second:
        assert piece.batch.keys() == batch.keys()
        assert piece.batch["input_ids"].equal(batch["input_ids"])


@pytest.mark.parametrize("first_row", [[9, 9, 1, 9, 9], [9, 9, 9, 9, 1]], ids=["apart", "adjoining"])
def test_images_follow_their_placeholders(first_row):
    text = torch.tensor([first_row, [1, 1, 1, 1, 1], [1, 9, 9, 1, 1]])
    batch = Batch({"input_ids": text, "pixel_values": torch.arange(3)}, IMAGES)
    pieces = [batch.take(row, row + 1).get("pixel_values", torch.empty(0)).tolist() for row in range(3)]
    assert pieces == [[0, 1], [], [2]]


def test_patches_follow_their_grid():
    text, grid = torch.tensor([[9, 9, 9], [1, 9, 1]]), torch.tensor([[1, 2, 2], [1, 2, 4], [1, 2, 2]])
    last = Batch({"input_ids": text, "pixel_values": torch.arange(16), "image_grid_thw": grid}, IMAGES).take(1, 2)
    assert (last["pixel_values"].tolist(), last["image_grid_thw"].tolist()) == ([12, 13, 14, 15], [[1, 2, 2]])


def test_images_that_match_no_rows_keep_the_batch_whole():
    batch = Batch({"input_ids": torch.tensor([[9, 9, 9], [9, 1, 1]]), "pixel_values": torch.arange(3)}, IMAGES)
    assert "pixel_values" in batch.indivisible


def test_joined_batches_are_padded_as_a_collator_would():
    short = {"input_ids": torch.tensor([[5]]), "labels": torch.tensor([[5]]), "ids": ["a"], "flag": True}
    long = {"input_ids": tokens(2, 2) + 1, "labels": tokens(2, 2) + 1, "ids": ["b", "c"], "flag": True}
    joined = join_batches([Batch(short), Batch(long)])
    assert joined["labels"].tolist() == [[5, -100], [1, 2], [3, 4]]
    assert joined["attention_mask"].tolist() == [[1, 0], [1, 1], [1, 1]]
    assert (joined["ids"], joined["flag"]) == (["a", "b", "c"], True)
    left_padded = Batch(long | {"attention_mask": torch.tensor([[0, 1], [1, 1]])})
    assert join_batches([Batch(short), left_padded])["input_ids"][0].tolist() == [0, 5]


def test_an_entry_for_each_pair_is_joined_too():
    one, other = (Batch({"input_ids": tokens(2 * n), "margins": torch.full([n], n)}) for n in (1, 2))
    assert join_batches([one, other])["margins"].tolist() == [1, 2, 2]


@pytest.mark.parametrize(("one", "other"), [({"flag": 1}, {"flag": 2}), ({"extra": tokens(2)}, {})])
def test_batches_that_differ_in_more_than_rows_are_not_joined(one, other):
    with pytest.raises(UserError, match=next(iter(one))):
        join_batches([Batch({"input_ids": tokens(2), **each}) for each in (one, other)])


def test_outputs_join_by_layer_and_by_image():
    with_image = {"hidden_states": (tokens(1),) * 2, "image_features": [tokens(1), tokens(2)]}
    joined = join_outputs([{"hidden_states": (tokens(2),) * 2}, with_image, with_image])
    assert [len(each) for each in joined["hidden_states"]] == [4, 4]
    assert [len(each) for each in joined["image_features"]] == [1, 2, 1, 2]
