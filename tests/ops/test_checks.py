import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor
from torch.utils.flop_counter import FlopCounterMode

from dpaudit import AuditError, AuditWarning
from dpaudit.core.session import Session
from dpaudit.ops.checks.checker import MAX_FAULTS, OpChecks
from dpaudit.ops.op_checks import checking_ops
from tests.ops.helpers import checked, outcome, text_of, verdicts
from tests.ops.models import MODELS

NAN, INF = float("nan"), float("inf")


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.long)


def assign(target, where, values):
    target[where] = values
    return target


FATAL = {
    "index-out-of-range": [
        (lambda: nn.Embedding(1, 768)(tensor([1, 2, 3])), "input[0] is 1, but the valid range is 0 to 0"),
        (lambda: nn.Embedding(1, 768)(tensor([1, 2, 3])), "3 entries are affected"),
        (lambda: nn.Embedding(4, 2, max_norm=1)(tensor([[0, 4]])), "embedding: input[0, 1] is 4"),
        (lambda: nn.Embedding(4, 2)(tensor([-1], dtype=torch.int32)), "does not count from the end"),
        (lambda: nn.EmbeddingBag(4, 2, mode="sum")(tensor([[0, 9]])), "at least 10 rows"),
        (lambda: F.cross_entropy(grid(2, 3, 4), assign(zeros(2, 4), (1, 2), 255)), "target[1, 2] is 255"),
        (lambda: F.cross_entropy(grid(2, 3), tensor([-100, -1])), "pass ignore_index=-1"),
        (lambda: F.nll_loss(grid(2, 3), tensor([7, -100]), ignore_index=7), "target[1] is -100"),
        (lambda: F.multi_margin_loss(grid(2, 3), tensor([0, 3])), "use at least 4 classes"),
        (lambda: F.one_hot(tensor([1, -1])), "classes start at 0"),
        (lambda: grid(2, 3)[:, tensor([-4])], "counting from the end stops at -3"),
        (lambda: grid(2, 3, 4)[torch.ones(2, 3, dtype=torch.bool), tensor([4])], "axis 2 of the indexed tensor"),
        (lambda: grid(2, 3)[[0, 2]], "index[1] is 2"),
        (lambda: assign(grid(3), tensor([0, 3]), grid(2)), "index assignment"),
        (lambda: grid(2, 3).take(tensor([6])), "has 6 elements"),
        (lambda: F.max_unpool1d(grid(1, 1, 2), tensor([[[0, 4]]]), 2), "is 4, but the valid range is 0 to 3"),
    ],
    "index-shape": [
        (lambda: grid(32, 5).scatter_(1, zeros(32, 1, 112, 112), 1), "give the tensor the shape (32, 5, 112, 112)"),
        (lambda: grid(4, 5).gather(1, zeros(4)), "a 2-d index such as (4, 1)"),
        (lambda: grid(4, 5).gather(1, zeros(6, 2)), "an index of shape (4, 2) would fit"),
        (lambda: grid(4, 5).scatter(1, zeros(4, 3), grid(4, 1)), "a source of shape (4, 3) would fit"),
        (lambda: grid(4, 5).index_select(0, zeros(2, 2)), "flatten it to (4,)"),
        (lambda: grid(4, 5).index_add(0, zeros(2), grid(3, 5)), "a source of shape (2, 5) would fit"),
        (lambda: grid(4, 5)[:, zeros(4).bool()], "a mask of shape (5,) would fit"),
        (lambda: grid(4, 5)[zeros(2), zeros(3)], "(2,) and (3,) do not broadcast"),
        (lambda: grid(2, 3).masked_scatter(tensor([True, True, False]), grid(3)), "selects 4 elements"),
    ],
    "invalid-value": [
        (lambda: F.binary_cross_entropy(tensor([0.5, 1.25]), tensor([0.0, 1.0])), "input[1] is above 1"),
        (lambda: F.binary_cross_entropy(tensor([0.5]), tensor([-1.0])), "target[0] is negative"),
        (lambda: torch.multinomial(tensor([[1.0, 1.0], [0.0, 0.0]]), 1), "input.sum(-1)[1] is zero"),
        (lambda: torch.bernoulli(tensor([NAN])), "made the NaN"),
        (lambda: torch.poisson(tensor([-1.0])), "a rate must be zero or more"),
        (lambda: tensor([4]) // 0, "divisor is zero"),
        (lambda: 4 % tensor([1, 0]), "divisor[1] is zero"),
        (lambda: tensor([4]).fmod_(tensor([0])), "fmod_"),
        (lambda: torch.div(tensor([4]), tensor([False]), rounding_mode="trunc"), "divisor[0] is zero"),
        (lambda: grid(2).repeat_interleave(tensor([2, -1])), "repeats[1] is negative"),
    ],
}


@pytest.mark.parametrize(("rule", "function", "words"), [(rule, *case) for rule in FATAL for case in FATAL[rule]])
def test_a_fatal_fault_is_explained_and_raises_what_the_cpu_would(rule, function, words):
    (finding,), error = checked(function, fatal_only=True)
    assert verdicts([finding]) == [(rule, "error")]
    assert words in text_of(finding) and words in str(error)
    assert finding.location.file == __file__
    assert type(error) is type(outcome(function))


def test_bag_offsets_past_the_end_never_reach_the_kernel():
    (finding,), error = checked(lambda: F.embedding_bag(tensor([0, 1]), grid(4, 2), tensor([0, 90]), mode="sum"))
    assert "offsets[1] is 90" in finding.message and isinstance(error, RuntimeError)


LEGAL = [
    lambda: grid(256, 8).scatter(1, torch.arange(4).expand(256, 4), grid(256, 8)),
    lambda: F.cross_entropy(grid(2, 3), tensor([-100, 2])),
    lambda: F.cross_entropy(grid(2, 3), tensor([255, 2], dtype=torch.uint8), ignore_index=255),
    lambda: F.cross_entropy(grid(2, 3), grid(2, 3) * 9),
    lambda: F.multilabel_margin_loss(grid(1, 3), tensor([[2, -1, -1]])),
    lambda: grid(3)[tensor([-3, -1])],
    lambda: grid(3).index_fill(0, tensor([-1]), 5),
    lambda: grid(3).gather(0, zeros(0)),
    lambda: tensor(2.0).gather(0, tensor(0)),
    lambda: nn.Embedding(3, 2)(zeros(0)).shape,
    lambda: tensor([4.0]) // 0 + tensor([4]) / 0 + tensor([4]) // 0.0,
    lambda: tensor([NAN, INF]).bool(),
    lambda: tensor([-(2.0**31), 2.0**31 - 128]).int(),
    lambda: grid(3).scatter(0, zeros(3), torch.ones(3)),
    lambda: grid(3).scatter_add(0, zeros(3), grid(3)),
    lambda: grid(3).index_put((zeros(3),), grid(3), accumulate=True),
    lambda: assign(grid(2, 2), (tensor([0, 0]), tensor([0, 1])), grid(2)),
    lambda: tensor([1, 1, 1, 5, 4]).topk(2).indices,
    lambda: tensor([1, 1, 0]).sort(stable=True).indices,
    lambda: tensor([1, 1, 0]).mode().values,
    lambda: (tensor([1.0, 1.0, 0.0]).unique(), tensor([1.0, 1.0, 0.0]).quantile(0.5)),
    lambda: torch.vmap(lambda row, at: row.gather(0, at))(grid(2, 3), zeros(2, 1)),
    lambda: torch.func.grad(lambda x: x[tensor([1])].sum())(grid(3)),
    lambda: nn.Embedding(3, 2, device="meta")(zeros(2).to("meta")).shape,
    lambda: (grid(2, 2).to_sparse() @ grid(2, 2), grid(2, 2).to_sparse().index_select(0, tensor([-1])).to_dense()),
]


@pytest.mark.parametrize("function", LEGAL)
def test_legal_calls_pass_unchanged(function):
    findings, result = checked(function)
    assert not findings
    torch.testing.assert_close(result, function(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("function", [lambda: grid(2).gather(5, zeros(1)), lambda: grid(2).gather(0, grid(1))])
def test_other_mistakes_get_torchs_own_error(function):
    findings, error = checked(function)
    assert not findings and repr(error) == repr(outcome(function))


SILENT = [
    (lambda: tensor([1.0, NAN]).long(), "invalid-value", "error", "NaN is cast to int64, which cannot hold it"),
    (lambda: tensor([3e9]).int(), "invalid-value", "error", "out of range"),
    (lambda: assign(zeros(2), slice(None), tensor([1.0, INF])), "invalid-value", "error", "inf is cast"),
    (lambda: tensor([0.0, 2.0]).log().long(), "invalid-value", "info", "CPU and GPU agree"),
    (lambda: assign(grid(3, 2), tensor([2, -1]), grid(2, 2)), "unspecified-order", "info", "2 collisions"),
    (lambda: grid(3, 2).index_copy(0, zeros(2), grid(2, 2)), "unspecified-order", "info", "one place"),
    (lambda: grid(3).put(tensor([0, -3]), grid(2)), "unspecified-order", "info", "one place"),
    (lambda: tensor([5, 4, 4]).topk(2), "unspecified-order", "info", "1 tie"),
    (lambda: torch.ones(1).expand(2**31 + 1).to("meta").sum(), "large-tensor", "info", "2,147,483,649 elements"),
    (lambda: torch.empty(151, 4_800_000)[:, 0].argmax(), "large-tensor", "info", "spans 2,880,000,004 bytes"),
]


@pytest.mark.parametrize(("function", "rule", "severity", "words"), SILENT)
def test_a_silent_fault_is_recorded_and_the_operation_runs(function, rule, severity, words):
    findings, result = checked(function)
    assert set(verdicts(findings)) == {(rule, severity)} and words in text_of(findings[0])
    assert not isinstance(result, Exception)
    assert not checked(function, fatal_only=True)[0]


INDEXERS = {
    "gather": lambda x, axis, index: x.gather(axis, index),
    "scatter": lambda x, axis, index: x.scatter(axis, index, 1.0),
    "scatter_reduce": lambda x, axis, index: x.scatter_reduce(axis, index, grid(*[3] * index.ndim), "amax"),
    "index_select": lambda x, axis, index: x.index_select(axis, index),
    "index_fill": lambda x, axis, index: x.index_fill(axis, index, 1.0),
    "index_add": lambda x, axis, index: x.index_add(axis, index, x),
    "subscript": lambda x, axis, index: x[(slice(None),) * (axis % x.ndim) + (index,)],
    "take": lambda x, axis, index: x.take(index),
    "one_hot": lambda x, axis, index: F.one_hot(index, len(x)),
}
shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3)


@st.composite
def integers(draw, lowest, highest, shape=None):
    shape = torch.Size(shape or draw(shapes))
    values = st.lists(st.integers(lowest, highest), min_size=shape.numel(), max_size=shape.numel())
    return tensor(draw(values)).view(shape)


@pytest.mark.parametrize("name", INDEXERS)
@given(shape=shapes, index=integers(0, 2) | integers(-4, 3), data=st.data())
def test_an_index_is_faulted_exactly_when_the_cpu_refuses_it(name, shape, index, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    expected = outcome(lambda: INDEXERS[name](grid(*shape), axis, index))
    findings, result = checked(lambda: INDEXERS[name](grid(*shape), axis, index))
    assert type(result) is type(expected)
    assert len(findings) == isinstance(expected, Exception)


@given(index=integers(0, 2, (2, 3)), values=integers(0, 1, (2, 3)), by_scatter=st.booleans())
def test_writes_are_faulted_exactly_when_their_order_matters(index, values, by_scatter):
    def write(index, values):
        if by_scatter:
            return zeros(2, 3).scatter(1, index, values)
        return assign(zeros(2, 3), (tensor([[0], [1]]), index), values)

    orders = [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
    results = {str(write(index[:, order], values[:, order])) for order in orders}
    assert bool(checked(lambda: write(index, values))[0]) == (len(results) > 1)


@pytest.mark.parametrize("build", MODELS)
def test_a_training_step_is_the_same_to_the_bit(build):
    model, kwargs = build()

    def step():
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        output = twin(**kwargs)
        (output if torch.is_tensor(output) else output[0]).square().sum().backward()
        return [parameter.grad for parameter in twin.parameters()], torch.get_rng_state()

    findings, result = checked(step)
    assert all(finding.severity == "info" for finding in findings)
    torch.testing.assert_close(result, step(), rtol=0, atol=0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"words": nn.Embedding(5, 2)})

    def forward(self, ids):
        return self.body["words"](ids)


def test_a_fault_names_its_module_line_and_replica():
    model = Tagger()
    for options in ({"model": model}, {"model": nn.DataParallel(model)}, {"model": Tagger()}, {}):
        (finding,), _ = checked(lambda: model(tensor([5])), replica=2, **options)
        assert (finding.module, finding.location.source) == ("body.words", 'return self.body["words"](ids)')
        assert "in replica 2" in text_of(finding)


def test_a_refused_operation_writes_nothing_and_draws_nothing():
    target, state = grid(3), torch.get_rng_state()
    checked(lambda: target.scatter_(0, tensor([0, 3]), 9.0))
    checked(lambda: torch.multinomial(tensor([1.0, -1.0]), 1))
    assert torch.equal(target, grid(3)) and torch.equal(state, torch.get_rng_state())


def test_other_threads_and_later_code_are_not_checked():
    def bad():
        return repr(outcome(lambda: grid(2)[tensor([2])]))

    expected, seen = bad(), []
    with OpChecks() as checks:
        thread = threading.Thread(target=lambda: seen.append(bad()))
        thread.start()
        thread.join()
    assert [*seen, bad()] == [expected] * 2 and not checks.faults


def test_checks_work_with_other_modes_and_with_compiled_code():
    model = nn.Sequential(Tagger(), nn.Linear(2, 2))
    with torch.device("cpu"), FlopCounterMode(display=False) as counter:
        assert not checked(lambda: model(tensor([4])))[0]
        assert checked(lambda: model(tensor([5])))[0]
    assert counter.get_total_flops() == 8
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(checked(lambda: compiled(tensor([4])))[1], model(tensor([4])))
    assert isinstance(checked(lambda: compiled(tensor([5])))[1], IndexError)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_compiler_does_not_compile_the_checks():
    graphs = []
    compiled = torch.compile(lambda x: x[x > 0] * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
    findings, result = checked(lambda: compiled(grid(3)))
    assert not findings and result.tolist() == [2, 4] and len(graphs) <= 2


def test_operations_that_take_functions_still_run():
    findings, result = checked(lambda: torch.cond(tensor(True), lambda x: -x, lambda x: x + 1, (grid(2),)))
    assert not findings and result.tolist() == [0, -1]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_tracing_does_not_record_the_checks():
    findings, traced = checked(lambda: torch.jit.trace(Tagger(), tensor([1])))
    assert not findings and traced(tensor([4, 2])).shape == (2, 2)


def test_faults_are_bounded_and_leave_room_for_a_fatal_one():
    lines = "x.sort()\n" * (MAX_FAULTS + 20) + "x[x + 9]"
    findings, _ = checked(lambda: exec(lines, {"x": zeros(2)}))
    assert len(findings) == MAX_FAULTS + 1 and findings[-1].rule == "index-out-of-range"


def test_the_innermost_block_reports_once_and_the_exception_passes():
    outer, inner = Session(on_finding="warn"), Session(on_finding="warn")
    with pytest.warns(AuditWarning) as caught, pytest.raises(IndexError), checking_ops(outer), checking_ops(inner):
        Tagger()(tensor([5]))
    assert len(caught) == 1 and not outer.report().findings and len(inner.report().findings) == 1


def test_raising_waits_for_the_users_except_clause():
    handled = False
    with pytest.raises(AuditError, match="index-out-of-range"), checking_ops(Session(on_finding="raise")):
        handled = isinstance(outcome(lambda: Tagger()(tensor([5]))), IndexError)
    assert handled


def test_a_silent_fault_warns_at_once_and_a_replica_leaves_that_to_its_caller():
    session = Session(on_finding="warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with checking_ops(session):
            tensor([NAN]).long()
            assert len(caught) == 1
            with checking_ops(session, replica=1):
                tensor([NAN]).int()
            assert len(caught) == 1
        assert len(caught) == 2
