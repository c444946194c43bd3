"""The table of file operations behind each barrier, against the same operations without one."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dpaudit.isolation.choice import CHOSEN_BARRIER
from dpaudit.isolation.refusals import read_refusals
from dpaudit.isolation.settings import is_within
from tests.isolation import operations
from tests.isolation.conftest import BARRIERS, isolated, require, snapshot

NUMBERS = {name: str(number) for number, name in enumerate(operations.OPERATIONS)}


def prepared(root):
    for number in NUMBERS.values():
        operations.prepare(root / number)
    return root


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    root = prepared(tmp_path_factory.mktemp("plain"))
    return json.loads(subprocess.check_output([sys.executable, operations.__file__, root]))


@pytest.fixture(scope="module", params=BARRIERS)
def rehearsal(request, tmp_path_factory):
    require(request.param)
    root = prepared(tmp_path_factory.mktemp("isolated"))
    before = {name: snapshot(root / number) for name, number in NUMBERS.items()}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(CHOSEN_BARRIER, request.param)
        monkeypatch.chdir(root)
        with isolated(sys.executable, operations.__file__, root) as (run, process):
            assert process.returncode == 0, process.stderr
            results, refusals, changes = json.loads(process.stdout), read_refusals(run.settings), run.changes()
    return SimpleNamespace(
        barrier=request.param, root=root, before=before, results=results, refusals=refusals, changes=changes
    )


@pytest.mark.parametrize("name", operations.OPERATIONS)
def test_an_operation_changes_nothing_real_and_works_or_is_reported(name, rehearsal, oracle):
    if oracle[name]["result"] == "raised ModuleNotFoundError":
        pytest.skip("its library is not installed")
    folder = rehearsal.root / NUMBERS[name]
    assert snapshot(folder) == rehearsal.before[name]
    refusals = [refusal for refusal in rehearsal.refusals if is_within(refusal.target, str(folder))]
    if rehearsal.barrier == "namespaces" or name in operations.IN_PYTHON:
        assert rehearsal.results[name] == oracle[name]
        assert not refusals
    elif rehearsal.results[name] != oracle[name] and sys.platform == "linux":
        assert operations.__file__ in [file for file, _ in refusals[0].stack]


@pytest.mark.parametrize(
    "name, written, removed",
    [
        ("overwrite", ["old.txt"], []),
        ("rmtree", [], ["runs"]),
        ("exit handler", [], ["runs"]),
        ("rmtree, then mkdir", [], ["runs/1.pt", "runs/2.pt", "runs/deep"]),
        ("replace", ["runs/1.pt"], ["old.txt"]),
        ("write through a linked folder", ["disk/a"], []),
        ("sqlite3", [], []),
        ("program that only reads", [], []),
    ],
)
def test_the_changes_are_listed(name, written, removed, rehearsal):
    folder = str(rehearsal.root / NUMBERS[name])

    def listed(paths):
        return sorted(os.path.relpath(path, folder) for path in paths if is_within(path, folder))

    assert (listed(rehearsal.changes.written), listed(rehearsal.changes.removed)) == (written, removed)
