"""Scatter, replicas and gather on virtual GPUs, against what real GPUs did and against torch's own logic."""

from collections import OrderedDict, namedtuple
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel._functions import Scatter
from torch.nn.parallel.scatter_gather import scatter_kwargs
from torch.nn.utils.rnn import pack_sequence

import dpaudit
from dpaudit.core.batch import Batch
from tests.dp.models import Net, loud

Pair = namedtuple("Pair", "left right")


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def parallel(request):
    """Makes a DataParallel from a forward. The real GPU checks that the table below is right."""
    is_real = request.param == "real"

    def build(forward, count=4, dim=0, **attributes):
        return nn.DataParallel(Net(forward, **attributes).cuda(), [0] * count if is_real else range(count), dim=dim)

    if is_real:
        yield build
    else:
        with dpaudit.watch(gpus=4, on_finding="record"):
            yield build


@pytest.mark.parametrize("rows, chunks", [(5, [2, 2, 1]), (9, [3, 3, 3]), (1, [1]), (0, [0, 0, 0, 0])])
def test_chunk_sizes(parallel, rows, chunks):
    assert parallel(lambda self, x: x.new_tensor([len(x)]))(torch.ones(rows, 2)).tolist() == chunks


def test_a_short_argument_drops_rows_or_fails_by_keyword(parallel):
    model = parallel(lambda self, x, y: x)
    assert len(model(torch.ones(8), torch.ones(1))) == 2
    with pytest.raises(AssertionError):
        model(torch.ones(8), y=torch.ones(1))


def test_a_plain_keyword_makes_an_empty_replica_unless_all_are_keywords(parallel):
    model = parallel(lambda self, x, flag: x)
    with pytest.raises(TypeError):
        model(torch.ones(2), flag=True)
    assert len(model(x=torch.ones(2), flag=True)) == 2


@pytest.mark.parametrize(
    "value, dim, error",
    [
        (torch.tensor(1.0), 0, RuntimeError),
        (torch.ones(4), 1, IndexError),
        (torch.eye(4).to_sparse(), 0, NotImplementedError),
        (pack_sequence([torch.ones(4, 2)] * 4), 0, ValueError),
    ],
)
def test_inputs_that_cannot_be_scattered(parallel, value, dim, error):
    with pytest.raises(error):
        parallel(lambda self, x: x, dim=dim)(value)


def test_last_axis_and_complex_numbers(parallel):
    for x, dim in ((torch.randn(2, 8), -1), (torch.randn(8, 2, dtype=torch.cfloat), 0)):
        assert torch.equal(parallel(lambda self, x: x, dim=dim)(x).cpu(), x)


def test_inside_a_replica(parallel):
    def forward(self, x):
        return x.new_tensor(
            [[len(list(self.parameters())), torch.is_inference_mode_enabled(), torch.is_grad_enabled()]]
        )

    model = parallel(forward, count=2, head=nn.Linear(2, 2))
    assert model(torch.ones(2)).tolist() == [[0, 0, 1]] * 2
    with torch.inference_mode():  # without gradients the first replica is handed the parameters themselves
        assert model(torch.ones(2))[0].tolist() == [2, 0, 0]
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert parallel(lambda self, x: self.head(x), head=nn.Linear(2, 2))(torch.ones(4, 2)).dtype == torch.float16


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_gather(parallel):
    x = torch.arange(12.0).view(4, 3)
    assert parallel(lambda self, x: x.sum())(x).shape == (4,)
    assert parallel(lambda self, x: x.sum())(x[:1]).shape == (1,)
    assert parallel(lambda self, x: "a")(x).startswith("<map object")
    assert [row.shape for row in parallel(lambda self, x: list(x), count=2)(x)] == [(6,), (6,)]
    assert parallel(lambda self, x: x if x[0, 0] else None)(x) is None
    assert parallel(lambda self, x: x.half() if x[0, 0] else x)(x).dtype == torch.float32


@pytest.mark.parametrize(
    "forward, dim, error",
    [
        (lambda self, x: x.sum(), 1, IndexError),
        (lambda self, x: 1.5, 0, TypeError),
        (lambda self, x: x.cpu(), 0, AssertionError),
        (lambda self, x: x[:, : 1 + int(x[0, 0] > 0)], 0, RuntimeError),
    ],
)
def test_outputs_that_cannot_be_gathered(parallel, forward, dim, error):
    with pytest.raises(error):
        parallel(forward, dim=dim)(torch.arange(16.0).view(4, 4))


def nestings(leaves):
    def containers(inner):
        some = st.lists(inner, max_size=3)
        named = st.dictionaries(st.sampled_from("abc"), inner, max_size=3)
        return some | some.map(tuple) | named | named.map(OrderedDict) | st.builds(Pair, inner, inner)

    return st.recursive(leaves, containers, max_leaves=5)


def tensors(rows):
    return st.builds(lambda *shape: torch.arange(float(shape[0] * shape[1])).view(shape), rows, st.integers(1, 5))


OTHERS = st.sampled_from([None, 3, "text"])
ANY_VALUE = nestings(tensors(st.integers(1, 7)) | OTHERS)


@given(
    st.lists(ANY_VALUE, max_size=2),
    st.dictionaries(st.sampled_from("xy"), ANY_VALUE),
    st.integers(2, 5),
    st.sampled_from([0, 1, -1]),
)
def test_chunks_are_those_of_torchs_scatter(args, kwargs, replicas, dim):
    args = (torch.randn(6, 6), *args)
    with mock.patch.object(Scatter, "apply", lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim)):
        positional, named = scatter_kwargs(args, kwargs, list(range(replicas)), dim)
    count = max(len(positional), len(named))
    expected = [Batch(own, dict(named[at]) if at < len(named) else {}).shapes() for at, own in enumerate(positional)]
    report = dpaudit.audit(Net(lambda self, *args, **kwargs: None), args, kwargs, replicas=replicas, dim=dim)
    for path, record in zip(Batch(args, kwargs).shapes(), report.inputs, strict=True):
        assert record.path == str(path)
        assert list(record.chunks) == [shapes.get(path) for shapes in expected][:count]


@given(
    st.integers(2, 9).flatmap(lambda rows: st.tuples(tensors(st.just(rows)), nestings(tensors(st.just(rows))))),
    st.integers(2, 8),
)
def test_any_nesting_of_per_sample_tensors_comes_back_whole(args, replicas):
    report = dpaudit.audit(Net(lambda self, *args: args), args, replicas=replicas)
    assert not loud(report), report
    assert [record.shape for record in report.outputs] == [record.shape for record in report.inputs]


@given(st.permutations(range(3)), st.integers(4, 6), st.integers(2, 3), st.booleans())
def test_batch_axis_is_measured_when_all_axes_have_one_size(order, size, replicas, batch_first):
    model = Net(lambda self, x: self.rnn(x.permute(order))[1][0], rnn=nn.GRU(size, 3, batch_first=batch_first))
    report = dpaudit.audit(model, torch.randn(size, size, size), replicas=replicas)
    axis = order[0 if batch_first else 1]
    assert (report.inputs[0].batch_dim, report.inputs[0].batch_dim_source) == (axis, "measured")
    assert loud(report) == ([] if axis == 0 else ["non-batch-split"])
