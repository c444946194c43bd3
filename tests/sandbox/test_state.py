"""Whatever a forward changes is put back, or the report says that it was not."""

import array
import collections
import dataclasses
import functools
import itertools
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpaudit
from dpaudit.sandbox.rng import RandomState
from tests.dp.models import Net

X = torch.linspace(-1, 1, 24).view(6, 4)
STEP = 0
KINDS = {}


def kind(build):
    """``build`` returns the model's attributes, what forward does to them, and a function that reads the state."""
    KINDS[build.__name__] = build
    return build


@kind
def large_array():
    bank = np.zeros(3_000_000)
    return dict(bank=bank), lambda self: np.add.at(self.bank, 5, 1), bank.sum


@kind
def long_list():
    rows = [torch.zeros(1) for _ in range(5000)]
    return dict(rows=rows), lambda self: self.rows[-1].add_(1), rows[-1].item


@kind
def slots():
    stats = dataclasses.make_dataclass("Stats", [("n", int, 0)], slots=True)()
    return dict(stats=stats), lambda self: setattr(self.stats, "n", self.stats.n + 1), lambda: stats.n


@kind
def iterator():
    schedule = iter(range(100))
    return dict(schedule=schedule), lambda self: next(self.schedule), schedule.__length_hint__


@kind
def counter_from_itertools():
    count = itertools.count()
    return dict(count=count), lambda self: next(self.count), lambda: repr(count)


@kind
def sobol_engine():
    engine = torch.quasirandom.SobolEngine(2)
    return dict(engine=engine), lambda self: self.engine.draw(3), lambda: (engine.num_generated, engine.quasi.tolist())


@kind
def class_attribute():
    class Counted:
        calls = 0

    def change(self):
        Counted.calls += 1
        Counted.new = 1

    return {}, change, lambda: (Counted.calls, hasattr(Counted, "new"))


@kind
def global_number():
    def change(self):
        global STEP, MADE_BY_FORWARD
        STEP = MADE_BY_FORWARD = STEP + 1

    return {}, change, lambda: (STEP, "MADE_BY_FORWARD" in globals())


@kind
def closure():
    calls = 0

    def change(self):
        nonlocal calls
        calls += 1

    return {}, change, lambda: calls


@kind
def another_module():
    settings = types.ModuleType("settings")
    settings.step = 0

    def change(self):
        settings.step += 1

    return {}, change, lambda: settings.step


@kind
def attributes_of_containers_and_tensors():
    log, table = type("Log", (list,), {})(), torch.ones(2)
    log.count = table.count = 0

    def change(self):
        self.log.count += 1
        self.table.count += 1

    return dict(log=log, table=table), change, lambda: (log.count, table.count)


@kind
def containers_of_the_standard_library():
    parts = array.array("i"), collections.ChainMap({}), weakref.WeakValueDictionary(), threading.local()

    def change(self):
        numbers, chain, weak, local = self.parts
        numbers.append(1)
        chain["seen"] = weak["seen"] = local.seen = X

    return dict(parts=parts), change, lambda: (*map(len, parts[:3]), hasattr(parts[3], "seen"))


@kind
def iterator_in_a_list():
    schedules = [iter(range(100))]
    return dict(schedules=schedules), lambda self: next(self.schedules[0]), schedules[0].__length_hint__


@kind
def method_of_a_list():
    calls = []
    return dict(note=calls.append), lambda self: self.note(1), calls.__len__


@kind
def cached_function():
    table = functools.cache(torch.ones)
    return dict(table=table), lambda self: self.table(3), lambda: table.cache_info().currsize


@kind
def closures_whose_tensors_share_a_name():
    def counter():
        total = torch.zeros(())
        return lambda: total.add_(1), total

    steps, totals = zip(counter(), counter(), strict=True)
    return dict(steps=steps), lambda self: [step() for step in self.steps], lambda: list(map(float, totals))


@kind
def closure_with_the_name_of_a_parameter():
    kept = torch.zeros(())
    return dict(kept=nn.Parameter(torch.ones(4))), lambda self: kept.add_(1), kept.tolist


@kind
def scripted_write():
    halve = torch.jit.CompilationUnit("def halve(w):\n    w.mul_(0.5)\n").halve
    kept = nn.Parameter(torch.ones(4), requires_grad=False)
    return dict(kept=kept), lambda self: halve(self.kept), kept.tolist


@kind
def write_by_a_custom_operator():
    kept = nn.Parameter(torch.ones(4), requires_grad=False)
    return dict(kept=kept), lambda self: torch.ops.dpaudit_tests.clear(self.kept), kept.tolist


@torch.library.custom_op("dpaudit_tests::clear", mutates_args=["values"])
def clear(values: torch.Tensor) -> None:
    values.detach().cpu().numpy()[:] = 0


@kind
def write_through_out():
    table = torch.ones(4)
    return dict(table=table), lambda self: torch.xlogy(table, 3.0, out=table), lambda: (table.tolist(), table._version)


@pytest.mark.parametrize("entry", [dpaudit.audit, dpaudit.compare_devices])
@pytest.mark.parametrize("name", KINDS)
def test_state_is_put_back(name, entry):
    attributes, change, read = KINDS[name]()

    def forward(self, x):
        change(self)
        return self.layer(x)

    model = Net(forward, layer=nn.Linear(4, 2), **attributes)
    before = read()
    report = entry(model, X)
    assert read() == before and all(getattr(model, key) is value for key, value in attributes.items())
    assert not [skip for skip in report.not_checked if "state" in skip.what]


def test_an_optimizer_that_steps_in_forward():
    def forward(self, x):
        self.layer(x).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return x * 2

    model = Net(forward, layer=nn.Linear(4, 2))
    model.optimizer, weight = torch.optim.Adam(model.parameters()), model.layer.weight
    model(X)
    weight.grad += 1

    def read():
        return str((model.optimizer.state_dict(), weight.tolist(), weight.grad.tolist(), weight._version))

    before = read()
    dpaudit.audit(model, X)
    assert read() == before


@pytest.mark.parametrize("gradient", [None, 2.0])
def test_a_reentrant_checkpoint_leaves_an_outside_gradient_alone(gradient):
    prompt = nn.Parameter(torch.ones(()))
    prompt.grad = gradient and torch.tensor(gradient)
    scaled = functools.partial(checkpoint, lambda y: y * prompt.to(y.device), use_reentrant=True)
    assert dpaudit.audit(Net(lambda self, x: scaled(self.layer(x)), layer=nn.Linear(4, 2)), X).ok
    assert prompt.grad == gradient


def test_a_generator_that_was_advanced_is_named():
    model = Net(lambda self, x: x * next(self.scales), scales=(scale for scale in range(1, 99)))
    assert "the state of scales" in [skip.what for skip in dpaudit.audit(model, X).not_checked]


def test_wrap_leaves_a_generators_items_to_the_training():
    model = Net(lambda self, x: x * next(self.scales), scales=(scale for scale in range(1, 99)))
    dpaudit.wrap(model, on_finding="record")
    assert torch.equal(model(X), X) and torch.equal(model(X), 2 * X)
    (skip,) = dpaudit.get_report(model).undecided
    assert "takes items from scales" in skip.reason
    dpaudit.unwrap(model)


@pytest.mark.parametrize("maxsize", [None, 2, 8])
def test_a_cache_keeps_its_own_entries_and_none_of_the_audits(maxsize):
    table = functools.lru_cache(maxsize)(lambda size: {"noise": torch.randn(size)})
    model, first = Net(lambda self, x: x * table(x.size(1))["noise"].to(x.device)), table(1)
    assert dpaudit.audit(model, X).ok
    assert table.cache_info().currsize == 1 and table(1) is first
    assert len(table(4)["noise"].unique()) == 4  # and not the audit's one fixed draw
    assert [len(table(size)["noise"]) for size in (*range(12), 4)] == [*range(12), 4]


UNCOPYABLE = {
    "lazy norm": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).eval(),
    "lazy beside weight_norm": lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.LazyLinear(2)),
    "script beside weight_norm": lambda: nn.Sequential(
        nn.utils.weight_norm(nn.Linear(4, 4)), torch.jit.script(nn.Linear(4, 2))
    ),
    "lazy beside a lock": lambda: Net(lambda self, x: self.head(x), head=nn.LazyLinear(2), lock=threading.Lock()),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(nn.Linear(4, 2).eval())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", [dpaudit.audit, dpaudit.compare_devices])
@pytest.mark.parametrize("name", UNCOPYABLE)
def test_models_that_cannot_be_copied_are_audited_and_still_work(name, entry):
    if (name, entry) == ("lazy norm", dpaudit.compare_devices) and torch.__version__ < "2.5":
        pytest.skip("this torch cannot initialise a lazy buffer under any dispatch mode")
    if name in ("script beside weight_norm", "frozen") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = UNCOPYABLE[name]()
    before = [(module, type(module), str(module)) for module in model.modules()]
    assert entry(model, X).ok
    assert [(module, type(module), str(module)) for module in model.modules()] == before
    assert len(model(X)) == len(X)


@pytest.mark.parametrize(
    "model, x, name", [(nn.Linear(4, 2), X.to("meta"), r"args\[0\]"), (nn.Linear(4, 2, device="meta"), X, "weight")]
)
def test_meta_tensors_are_named(model, x, name):
    with pytest.raises(ValueError, match=f"{name} is on the meta device"):
        dpaudit.audit(model, x)


def interrupted_audit(model, at):
    """Raises KeyboardInterrupt at this line of the sandbox's own code, and returns how many lines ran."""
    lines = 0

    def on_event(frame, event, value):
        nonlocal lines
        if not any(part in frame.f_code.co_filename for part in ("dpaudit/sandbox/", "prepared.py", "weights.py")):
            return None
        lines += event == "line"
        if lines == at:
            raise KeyboardInterrupt
        return on_event

    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        dpaudit.audit(model, X)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return lines


def decaying():
    def forward(self, x):
        self.layer.weight.data.mul_(0.5)
        self.seen += 1
        return self.layer(x)

    return Net(forward, buffers=["seen"], seen=torch.zeros(1), layer=nn.Linear(4, 2))


@functools.cache
def lines_in_an_audit():
    return min(interrupted_audit(decaying(), None) for _ in range(2))


@given(st.floats(0, 1) | st.floats(0.95, 1))
def test_an_interrupt_at_any_point_leaves_the_weights_intact(share):
    model = decaying()
    tensors = [*model.parameters(), *model.buffers()]
    before = [(id(tensor), tensor.tolist()) for tensor in tensors], dict(vars(model.layer))
    with torch.enable_grad():
        interrupted_audit(model, int(share * lines_in_an_audit()))
    assert [(id(tensor), tensor.tolist()) for tensor in (*model.parameters(), *model.buffers())] == before[0]
    assert vars(model.layer) == before[1]
    with torch.device("meta"):  # a function mode, which a left-over DisableTorchFunction would hide
        assert torch.ones(1).is_meta


def test_the_generator_of_another_accelerator_is_restored_and_its_draws_are_counted(monkeypatch):
    generator = torch.Generator().manual_seed(0)  # stands for Apple's
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: generator.set_state(state))
    state = RandomState(devices=map(torch.device, ["cpu", "meta", "mps"]))
    state.draw_constantly(0.5)
    assert not state.restore()
    drawn = torch.rand(3, generator=generator)
    assert state.restore()
    assert torch.equal(torch.rand(3, generator=generator), drawn)
