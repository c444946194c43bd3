"""Each sample gets its rank's random draws, also if the collate function moves it to another row."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from dpaudit.compare.reference import collating, row_order
from dpaudit.compare.reference.row_order import BatchLayout
from tests.compare.conftest import assert_equal, on_ranks


def test_a_random_slice_of_each_sorted_sequence_is_no_fault():
    assert_equal(on_ranks("sorted_batches.py"), steps=3)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=4, max_size=7), st.booleans(), st.booleans(), st.randoms())
def test_the_layout_says_which_of_the_ranks_rows_is_where(lengths, sorts, is_time_first, chance):
    samples = [torch.arange(length) + 10 * place + 1 for place, length in enumerate(lengths)]

    def collate(chosen):
        rows = [samples[row] for row in chosen]
        places = sorted(range(len(rows)), key=lambda place: -len(rows[place]) if sorts else place)
        ids = F.pad(pad_sequence([rows[place] for place in places], batch_first=True), (0, 9))
        return ids.T if is_time_first else ids, np.array([len(rows[place]) for place in places]), torch.tensor(places)

    given_layout = BatchLayout((3, len(samples) - 3), tuple(chance.sample(range(len(samples)), len(samples))))
    pieces = list(map(collate, collating.rows_of_ranks(given_layout.sizes)))
    joined = collating.collated(collate, pieces, given_layout)
    layout = joined.layout or given_layout
    *of_ranks, of_whole = (ids[0] if is_time_first else ids[:, 0] for ids, *_ in (*pieces, joined.value))
    assert torch.equal(torch.cat(of_ranks)[row_order.positions(layout.sizes, layout)], of_whole)
    assert sorts or joined.layout is None
