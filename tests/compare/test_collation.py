"""The reference's batches are the ranks' work, or are known not to be."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from dpaudit.compare.reference import collating, joining
from dpaudit.compare.reference.row_order import BatchLayout
from tests.compare.conftest import assert_equal, on_ranks, only


@pytest.mark.parametrize("name", ["numbered_boxes", "numbered_boxes_from_a_stream", "list_of_targets", "whole_batches"])
def test_correct_ways_of_making_batches(name):
    assert_equal(on_ranks("collation.py", name), steps=3)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_a_model_that_is_traced_after_its_training():
    assert_equal(on_ranks("collation.py", "traced_afterwards"), steps=3)


def test_a_fault_shows_through_augmentation_and_collation():
    only(on_ranks("collation.py", "numbered_boxes", "bug"), "gradient-mismatch", "2.000", marked="bug")


def test_one_device_gets_what_side_loaders_add_to_each_ranks_batch():
    assert_equal(on_ranks("collation.py", "side_loaders"), steps=3)
    only(on_ranks("collation.py", "side_loaders", "bug"), "gradient-mismatch", "2.000", marked="bug")


def test_the_garbage_collector_does_not_decide_which_models_and_loaders_are_paired():
    assert_equal(on_ranks("collation.py", "restarted", ignore="stale-shuffle"), steps=6)


def test_a_result_that_depends_on_the_padding_is_said_to():
    only(on_ranks("collation.py", "unmasked_padding"), "gradient-mismatch", "more padding than a rank's")


def test_steps_that_the_scaler_skips_are_not_taken_for_accumulation():
    report = on_ranks("collation.py", "skipped_steps")
    only(report, "gradient-mismatch", "0.500 times", marked="skipped_steps")
    assert report.coverage.samples_per_step == 8 and report.coverage.steps == 4, report


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def numbered(rows):
    return torch.cat([F.pad(row[:, None], (1, 0), value=place) for place, row in enumerate(rows)])


def masked(batch):
    return batch * torch.randint(1, 1000, batch.shape)


def global_batch(collate_fn, lengths):
    rows = [torch.arange(length) + 10 * place + 1 for place, length in enumerate(lengths)]
    pieces = [collate_fn(rows[:3]), collate_fn(rows[3:])]
    layout = BatchLayout((3, len(rows) - 3))
    return collating.collated(lambda chosen: collate_fn([rows[row] for row in chosen]), pieces, layout), pieces, rows


@given(st.lists(st.integers(1, 5), min_size=4, max_size=6))
def test_what_collate_draws_comes_from_the_ranks_and_what_it_numbers_from_the_whole(lengths):
    joined, pieces, rows = global_batch(lambda rows: {"ids": masked(padded(rows)), "table": numbered(rows)}, lengths)
    assert joined.is_exact and torch.equal(joined.value["table"], numbered(rows))
    assert torch.equal(joined.value["ids"], padded([row for piece in pieces for row in piece["ids"]]))


@pytest.mark.parametrize(
    "collate_fn",
    [
        lambda rows: masked(numbered(rows)),
        lambda rows: masked(padded([row.flip(0) for row in rows]).flip(1)),
        lambda rows: (padded(rows), torch.randperm(len(rows))),
        lambda rows: (padded(rows), random.random()),
    ],
    ids=["random table", "padded in front", "partners", "one draw for the batch"],
)
def test_what_cannot_be_joined_is_known_to_be_unequal(collate_fn):
    assert not global_batch(collate_fn, [2, 1, 2, 5, 3, 4])[0].is_exact


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4))
def test_concatenating_stacked_batches_is_stacking_all_samples(sizes):
    samples = [{"x": torch.randn(2), "name": f"sample {index}", "label": index} for index in range(sum(sizes))]
    pieces = [default_collate([samples[row] for row in rows]) for rows in collating.rows_of_ranks(sizes)]
    joined, expected = joining.concatenated(pieces, BatchLayout(tuple(sizes))), default_collate(samples)
    assert joined.is_exact and joined.value.pop("name") == expected.pop("name")
    torch.testing.assert_close(joined.value, expected)
