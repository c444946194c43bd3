import torch

from dpaudit.core.trees import tensors_in


def test_the_tensors_of_nested_and_long_sequences_are_found():
    rows = list(torch.zeros(5000, 1))
    assert len(tensors_in([1, (2.0, rows[0]), [rows]])) == 5001


def test_a_samplers_indices_are_not_read_one_by_one():
    class Indices(list):
        def __iter__(self):
            raise AssertionError("this takes seconds for a large data set")

    assert tensors_in([Indices(range(5000))]) == []
