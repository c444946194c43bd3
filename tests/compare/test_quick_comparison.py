"""What ``compare --quick`` makes of a script whose epochs have twice the steps on one device."""

import os
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from dpaudit.compare.checks import evaluations
from dpaudit.compare.checks.phases import Phases
from dpaudit.compare.driver import Comparison
from dpaudit.compare.events.lines import calling_line
from dpaudit.compare.evidence import MetricKey
from dpaudit.compare.folder import Folder
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.compare.solo.process import carrying_out
from dpaudit.compare.solo.runs import SoloOutcome, SoloRuns
from dpaudit.compare.solo.task import BEGUN, Task
from dpaudit.core.session import Session
from dpaudit.isolation.run import IsolationOptions
from dpaudit.processes.plan import Jumps, Plan, Script
from tests import warm
from tests.compare.conftest import SCRIPTS, loud, only


def quickly(*arguments, name="reporting.py", **options):
    script = Script(str(SCRIPTS / name), arguments)
    with warm.jobs():
        return Comparison(script, Plan(quick=Jumps()), 2, **options).run().report


def test_a_metric_after_the_training_is_measured():
    reasons = []
    report = quickly("as_a_root", "long", "bug", "score", on_wait=reasons.append)
    only(report, "metric-mismatch", "`score`", marked="as_a_root")
    assert len(reasons) == 2 and "which reported numbers are metrics" in reasons[0] and "timings" in reasons[1]


def test_a_schedule_that_is_sized_by_the_world_size_passes_unless_the_loader_has_divided_already():
    report = quickly("by_samples", name="small_faults.py")
    assert report.ok and "sized by the world size" in report.findings[0].message, report
    only(quickly("by_samples", "bug", name="small_faults.py"), "update-mismatch", marked="by_samples")


def test_solo_runs_share_the_time_budget_and_their_set_up_is_free(monkeypatch):
    started = []

    def set_up_and_train(self, task, folder, stop):
        started.append(task)
        assert not stop.wait(0.3)
        folder.put(BEGUN)
        return SoloOutcome(stop.wait(30), {})

    monkeypatch.setattr(SoloRuns, "_run", set_up_and_train)
    solo = SoloRuns(Script("x.py"), Plan(quick=Jumps(0.1)), False, 0, IsolationOptions(), {}, (), 100.0, print)
    assert [outcome.has_failed for outcome in (*solo(Task(1)), *solo(Task(2)))] == [True, True]
    assert solo.is_out_of_time and started == [Task(1)]


def test_a_crash_after_the_training_is_seen_on_one_device_too():
    report = quickly("always_fails", "long")
    assert report.verdict == "inconclusive" and not loud(report), report


@pytest.mark.parametrize(("events", "samples"), [("LBLB", 8), ("LLBB", 8), ("LLB", 4), ("LBB", 4)])
def test_a_step_counts_the_batches_that_it_trains_on_whenever_they_are_loaded(events, samples):
    phases = Phases(state := SimpleNamespace(step=1, backwards=0), None)
    for event in events:
        if event == "L":
            state.batch = SimpleNamespace(layout=BatchLayout((2, 2)))
            phases.on_training_batch([])
        else:
            state.backwards += 1
            phases.after_backward()
    assert phases.take_trained_samples() == samples


def test_a_trainers_teacher_is_not_among_the_calls_that_a_solo_run_disturbs():
    file = os.path.join(sysconfig.get_path("purelib"), "some_trainer.py")
    train = compile("call(teacher)\nlearn()\ncall(student)", file, "exec")
    followed = evaluations.Evaluations(SimpleNamespace(step=1))
    evaluations.mark(outputs := [torch.ones(1)], evaluations.EVALUATION)
    models = {"teacher": torch.nn.Identity(), "student": torch.nn.Identity()}
    exec(train, {"call": followed.is_evaluation, "learn": lambda: followed.on_training_use(outputs), **models})
    assert [(os.path.basename(place.file), place.line) for place in followed.places] == [("some_trainer.py", 3)]


def test_a_teacher_is_disturbed_only_in_the_evaluation_that_shares_its_line(tmp_path):
    student, teacher, x = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).eval(), torch.randn(3, 4)
    clean, lines = teacher(x), []

    def loss_and_target():
        scores = student(x)
        target = (lines.append(calling_line()), teacher(x))[1]
        return (scores - target).square().mean(), target

    loss_and_target()
    task = Task(9, frozenset([MetricKey(None, "score", 0)]), frozenset(lines), noise_seed=1)
    with carrying_out(Folder(tmp_path, seed=0), task, Session()):
        loss, target = loss_and_target()
        assert torch.equal(target, clean)
        loss.backward()
        student.eval()
        assert not torch.equal(loss_and_target()[1], clean)
