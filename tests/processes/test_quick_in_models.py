"""Conditions on the step inside a model's forward, under --quick."""

import itertools
import random
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from dpaudit.core.session import Session
from dpaudit.processes.in_process import auditing
from dpaudit.processes.plan import Jumps, Plan
from dpaudit.processes.quick.fast_forward import fast_forwarding
from tests.processes.test_quick import quickly


class Given(nn.Module):
    """Is told the step by the loop."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def forward(self, x, step):
        if step % 1000 == 0:
            self.log.add(("due", step))
        if step == 7777:
            self.log.add(("due", step))
        return x


class Counting(Given):
    calls = 0

    def forward(self, x, step):
        self.calls += 1
        return super().forward(x, self.calls)


class CountingInBuffer(Given):
    def __init__(self, log, dtype=torch.long):
        super().__init__(log)
        self.register_buffer("calls", torch.zeros(1, dtype=dtype))

    def forward(self, x, step):
        self.calls += 1
        if self.calls % 1000 == 0 or self.calls.item() == 7777:
            self.log.add(("due", step))
        return x


class InReplicaThread(Given):
    def forward(self, x, step):
        (thread := threading.Thread(target=super().forward, args=(x, step))).start()
        thread.join()
        return x


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.linear, self.layers = nn.Linear(1, 1), nn.ModuleList([layer])

    def forward(self, step):
        return self.layers[0](self.linear(torch.ones(1)), step)


def trains(training, make_layer, wrap=lambda model: model):
    model, step = wrap(Model(make_layer(training.log))), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(30):
        for _ in DataLoader(range(600)):
            model(step := step + 1).backward()
            optimizer.step()
            training.log.add(("step", step))
    training.log.add(("end", step))


def conditions_in(report):
    return [skip.what for skip in report.not_checked if "condition" in skip.what]


@pytest.mark.parametrize(
    "layer", [Given, Counting, CountingInBuffer, lambda log: CountingInBuffer(log, torch.float), InReplicaThread]
)
def test_conditions_in_a_forward_are_reached_in_their_true_steps(layer):
    tracers = sys.gettrace(), threading.gettrace()
    training, report = quickly(trains, layer)
    assert {(1000,), (7777,)} <= set(training.events("due")) and training.events("end") == [(18_000,)]
    assert all(step % 1000 == 0 or step == 7777 for (step,) in training.events("due"))
    assert len(training.events("step")) < 25 and report.verdict == "passed" and not conditions_in(report)
    assert (sys.gettrace(), threading.gettrace()) == tracers


def test_a_follower_moves_the_counters_inside_its_model(tmp_path):
    leader, _ = quickly(trains, CountingInBuffer, jumps=Jumps(folder=str(tmp_path)))
    follower, _ = quickly(trains, CountingInBuffer, jumps=Jumps(folder=str(tmp_path), leads=False))
    assert follower.log == leader.log


@pytest.mark.parametrize(("limit", "is_listed"), [(5000, True), (50_000, False)])
def test_a_counter_that_no_jump_moves_is_listed_if_the_whole_run_would_reach_its_limit(limit, is_listed):
    class Hidden(Given):
        steps = itertools.count(1)

        def forward(self, x, step):
            own_step = next(self.steps)
            return 2 * x if own_step > limit else x

    _, report = quickly(trains, Hidden)
    line = Hidden.forward.__code__.co_firstlineno + 2
    assert conditions_in(report) == ([f"the condition at test_quick_in_models.py:{line}"] if is_listed else [])
    assert report.verdict == "passed"


def test_a_count_that_only_a_call_gives_is_listed():
    class Asking(Given):
        def count(self):
            return 1

        def forward(self, x, step):
            return 2 * x if self.count() % 1000 == 0 else x

    _, report = quickly(trains, Asking)
    assert len(conditions_in(report)) == 1 and report.verdict == "passed"


@pytest.mark.parametrize("seed", range(6))
def test_conditions_on_shapes_hold_up_no_jump_and_are_not_listed(seed):
    lengths = random.Random(seed)

    class Padding(Given):
        def forward(self, x, step):
            tokens = x.expand(length := 100 + lengths.randrange(20) if step > 3 else 100 + step)
            if length % 128 == 0 or length > 512 or tokens.shape[0] % 8 or tokens.size(0) % 2:
                tokens = tokens.clone()
            return tokens.sum()

    training, report = quickly(trains, Padding)
    assert len(training.events("step")) < 25 and training.events("end") == [(18_000,)]
    assert report.verdict == "passed" and not conditions_in(report)


def test_torch_compile_is_not_given_the_trace_function():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Doubling(Given):
        def forward(self, x, step):
            return 2 * x if len(x) > 1 else x

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo detected")
        training, report = quickly(trains, Doubling, lambda model: torch.compile(model, backend=backend))
    torch.compiler.reset()
    assert graphs and training.events("end") == [(18_000,)] and report.verdict == "passed"


def test_a_data_parallel_call_is_compared_in_the_step_in_which_its_branch_is_due():
    class Centering(nn.Linear):
        def forward(self, x, step):
            x = super().forward(x)
            return x - x.mean(0) if step % 5000 == 0 else x

    with fast_forwarding(session := Session(), Jumps()), auditing(session, Plan(gpus=2)):
        model = nn.DataParallel(Centering(2, 2).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for step in range(1, 9000):
            model(torch.randn(8, 2).cuda(), step).sum().backward()
            optimizer.step()
    assert session.report().verdict == "failed", session.report()


LIBRARY = """\
import torch

class Codebook(torch.nn.Module):
    def __init__(self, log):
        super().__init__()
        self.log, self.tokens = log, 0
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, step):
        self.calls += 1
        if self.calls % 1000 == 0:
            self.log.add(("due", step))
        return x

class Told(Codebook):
    def forward(self, x, step):
        if step == 1000:
            self.log.add(("due", step))
        return x

class Uneven(Codebook):
    def forward(self, x, step):
        self.tokens += 100 + step % 7
        return 2 * x if self.tokens > 500_000 else x

class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.linear, self.layer = torch.nn.Linear(1, 1), layer

    def forward(self, step):
        return self.layer(self.linear(torch.ones(1)), step)
"""


@pytest.mark.parametrize("is_all_librarys", [False, True])
@pytest.mark.parametrize("layer", ["Codebook", "Told", "Uneven"])
def test_conditions_in_an_installed_librarys_model_are_reached_or_listed(tmp_path, layer, is_all_librarys):
    (file := tmp_path / "site-packages" / "quantizer.py").parent.mkdir()
    file.write_text(LIBRARY)
    exec(compile(LIBRARY, file, "exec"), library := {"__name__": "quantizer"})
    wrap = (lambda model: library["Model"](model.layers[0])) if is_all_librarys else lambda model: model
    training, report = quickly(trains, library[layer], wrap)
    assert training.events("end") == [(18_000,)] and len(training.events("step")) < 25 and report.verdict == "passed"
    if layer == "Uneven":
        assert conditions_in(report) == ["the condition at quantizer.py:24"]
    else:
        assert training.events("due")[0] == (1000,) and not conditions_in(report)
