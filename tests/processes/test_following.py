"""``watch`` follows the processes that its block starts."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import dpaudit
from tests.distributed import jobs
from tests.virtual.helpers import without_gpu

ROOT = str(Path(dpaudit.__file__).parents[1])
FORK = multiprocessing.get_context("fork")


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def call(kind=nn.Linear, then=None):
    nn.DataParallel(kind(4, 2))(torch.randn(8, 4))
    if then:
        then()


def in_child(context, *args, target=call):
    (child := context.Process(target=target, args=args)).start()
    child.join()
    return child.exitcode


def rules(report):
    return [finding.rule for finding in report.findings]


@without_gpu
def test_a_forked_child_adds_only_its_own_calls():
    model = nn.DataParallel(nn.Linear(4, 2))
    with dpaudit.watch(on_finding="record") as watcher:
        model(torch.randn(8, 4))
        in_child(FORK, target=lambda: [model(torch.randn(8, 4)) for _ in range(2)])
        in_child(FORK, Centred)
        assert rules(watcher.report) == ["cross-sample-op"]
    assert [(call.model, call.count) for call in watcher.report.calls] == [("Linear", 1), ("Linear", 2), ("Centred", 1)]
    assert not watcher.report.undecided


@without_gpu
@pytest.mark.parametrize("has_started", [False, True])
def test_a_child_can_use_a_gpu_only_if_its_parent_had_not(has_started):
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        torch.manual_seed(0)
        torch.ones(torch.cuda.device_count(), device="cuda" if has_started else "cpu")
        assert in_child(FORK, target=lambda: torch.ones(1) + 1) == 0
        assert in_child(FORK, target=lambda: torch.ones(1).cuda()) == has_started
    assert rules(watcher.report) == (["unsupported-on-cuda"] if has_started else [])


def test_a_fork_server_that_is_older_than_the_watch():
    in_child(jobs.CONTEXT)
    with (
        pytest.warns(dpaudit.AuditWarning, match="cross-sample-op"),
        dpaudit.watch() as outer,
        dpaudit.watch(on_finding="record") as inner,
    ):
        in_child(jobs.CONTEXT, Centred)
    assert rules(outer.report) == rules(inner.report) == ["cross-sample-op"]


@without_gpu
@pytest.mark.parametrize(
    ("ending", "status", "verdict", "words"),
    [
        (lambda: os._exit(0), 0, "passed", None),
        (lambda: sys.exit(7), 7, "passed", "exited with status 7"),
        (lambda: 1 / 0, 1, "inconclusive", "exited with status 1"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -9, "inconclusive", "killed or crashed"),
        (lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)), -15, "passed", "received SIGTERM"),
    ],
    ids=["exit", "message", "failure", "kill", "dismissal"],
)
def test_however_a_child_ends_its_calls_count(ending, status, verdict, words):
    with dpaudit.watch(on_finding="record") as watcher:
        assert in_child(FORK, nn.Linear, ending) == status
    report = watcher.report
    assert (report.verdict, len(report.calls)) == (verdict, 1)
    assert [words in skip.reason for skip in report.not_checked] == ([True] if words else [])


def test_a_subprocess_with_an_environment_of_its_own_that_imports_dpaudit_first_and_fails_as_a_rank():
    code = """if True:
        import dpaudit.api.watch, torch
        print(torch.cuda.device_count())
        torch.nn.DataParallel(torch.nn.Softmax(0))(torch.randn(8, 4))
        raise SystemExit(3)
    """
    with dpaudit.watch(gpus=3, on_finding="record") as watcher:
        environment = {"PYTHONPATH": ROOT, "LOCAL_RANK": "1"}
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert list(map(str, watcher.report.undecided)) == ["the rest of the job on rank 1: it exited with status 3"]
    assert done.stdout == "3\n", done.stderr
    assert rules(watcher.report) == ["cross-sample-op"]


def test_a_child_without_torch_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = (
        "import sys, importlib.util as u; u.find_spec('torch'); print(sys.path, {'torch', 'dpaudit'} & {*sys.modules})"
    )
    before, expected = dict(os.environ), subprocess.check_output([sys.executable, "-c", code], text=True)
    with dpaudit.watch(gpus=2) as watcher:
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == expected
        assert subprocess.check_output(["env"], env={"ONE": "1"}, executable="/usr/bin/env") == b"ONE=1\n"
    assert expected.startswith("their own")
    assert (watcher.report.ok, dict(os.environ)) == (True, before)


@pytest.mark.parametrize(("flags", "words"), [(["-I"], "started with -I"), ([], "could not start")])
def test_a_child_that_cannot_be_audited_is_inconclusive(tmp_path, flags, words):
    (tmp_path / "torch.py").write_text("")  # as in an environment that dpaudit does not work in
    (script := tmp_path / "train.py").write_text("" if flags else "import torch")
    with dpaudit.watch(on_finding="record") as watcher:
        subprocess.run([sys.executable, *flags, script], check=True)
    (skip,) = watcher.report.undecided
    assert words in skip.reason


def restarts(rank):
    """Rank 0 had begun an attempt that rank 1 never reached, and only rank 1's node counted the restart."""
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    if rank == 0:
        store = jobs.dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.add("dpaudit/1/0/places/0", 1)
        store.wait(["dpaudit/1/0/places/1"])
    with dpaudit.watch(on_finding="record") as watcher:
        jobs.train(jobs.DataLoader(jobs.dataset(), 4))
    return rules(watcher.report), [call.rank for call in watcher.report.calls], watcher.report.undecided


def test_ranks_find_each_other_after_a_restart():
    outcome = jobs.run(restarts, watch=None)
    assert outcome.values[0] == (["duplicate-data"], [0, 1], ()), outcome.errors
