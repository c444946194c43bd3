"""A name that torch no longer has costs only the feature that needs it."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.core import guard
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher, lookup
from dpaudit.core.torch_private.lookup import Feature, MissingName

KNOWN_TO_WORK = f"torch {lookup.OLDEST_TORCH} to {lookup.NEWEST_TORCH} are known to work"
PASSED = {"verdict": "passed", "not_checked": [], "findings": []}


@pytest.fixture(autouse=True)
def nothing_is_lost_afterwards(monkeypatch):
    monkeypatch.setattr(lookup, "_lost", {})
    monkeypatch.setattr(lookup, "_last_needed", {})


def unchanged(original):
    return original


def not_checked(session):
    return [(skip.what, skip.kind) for skip in session.report().not_checked]


@pytest.mark.parametrize("owner", [torch, nn.Module, os, lookup.find("torch.gone.Class")])
def test_a_public_name_that_is_gone_is_skipped_in_silence(owner):
    session, save = Session(), torch.save
    with patched([Patch(owner, "gone", unchanged), Patch(torch, "save", unchanged)]):
        assert torch.save is not save and "gone" not in vars(owner)
    assert not_checked(session) == []


def test_a_private_name_that_nobody_declared_is_listed():
    session = Session()
    with patched([Patch(nn.Module, "_gone", unchanged)]):
        assert not_checked(session) == [("what passes through torch.Module._gone", "limit")]


def test_a_lost_feature_is_inconclusive_only_for_a_session_that_used_it():
    point = Feature("flipping", used_by=["torch.fliplr"]).patch_point("torch._gone")
    session = Session()
    with patched([Patch(*point, unchanged)]):
        assert not_checked(session) == [("flipping", "limit")]
        assert torch.fliplr(torch.eye(2)).tolist() == [[0, 1], [1, 0]]
    assert not_checked(session) == [("flipping", "inconclusive")]
    assert not_checked(Session()) == [("flipping", "limit")]


@pytest.mark.parametrize("feature", [Feature("gone", used_by=["torch.gone"]), Feature("to come", since="99.0")])
def test_a_feature_that_this_torch_does_not_have_is_not_listed(feature):
    with patched([Patch(*feature.patch_point("torch._gone"), unchanged)]):
        assert not_checked(Session()) == []


def test_patches_that_only_work_together_are_skipped_together():
    save, points = torch.save, Feature("saving").patch_points("torch.save", "torch._gone")
    with patched(Patch(*point, unchanged) for point in points):
        assert torch.save is save
    assert "has no torch._gone" in str(*Session().report().not_checked)


def test_a_fallback_is_listed_once_it_is_called():
    function = Feature("counting").function("torch._gone", fallback=len)
    assert not_checked(Session()) == []
    assert function("abc") == 3 and not_checked(Session()) == [("counting", "limit")]


@pytest.mark.parametrize("name", ["gone", "uniform_.gone"])
def test_the_other_operators_are_still_intercepted(name):
    handlers = dict.fromkeys((name, "poisson"), lambda arguments, call: call() - 1)
    with dispatcher.intercepted("aten", handlers):
        assert torch.poisson(torch.zeros(1)).item() == -1
    assert not_checked(Session()) == [(f"calls of the operator {name}", "limit")]


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", ["save_file", "Writer.save"])
def test_a_name_that_a_library_has_lost_is_listed(name, is_loaded, tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    if is_loaded:
        sys.modules["some_library"] = types.ModuleType("some_library")
    with patched_on_import([("some_library", name, unchanged), ("never_imported", name, unchanged)]):
        __import__("some_library")
    del sys.modules["some_library"]
    assert not_checked(Session()) == [(f"what passes through some_library.{name}", "limit")]


@pytest.mark.parametrize(
    "read, path",
    [
        (lambda: torch.cuda.gone, "torch.cuda.gone"),
        (lambda: nn.Identity()._gone, "torch.nn.modules.linear.Identity._gone"),
        (lambda: __import__("torch.gone"), "torch.gone"),
        (lookup.find("torch._gone"), "torch._gone"),
    ],
    ids=["module attribute", "instance attribute", "module", "stand-in"],
)
def test_a_check_that_meets_a_missing_name_says_which(read, path, auditor_errors):
    entries = []
    with guard.guarded("a check", entries.append):
        read()
    assert auditor_errors() and [(entry.reason, entry.kind) for entry in entries] == [
        (f"torch {torch.__version__} has no {path}, which dpaudit needs; {KNOWN_TO_WORK}", "inconclusive")
    ]


def test_a_required_name_stops_an_audit_before_it_starts(monkeypatch):
    monkeypatch.setattr(lookup, "_missing_required", [])
    lookup.required("torch._gone")
    with pytest.raises(MissingName, match=r"has no torch\._gone"):
        dpaudit.audit(nn.Linear(2, 2), torch.ones(4, 2))


@pytest.mark.parametrize(
    "command",
    [
        ["dpaudit", "check", "torch.nn:Identity", "--input", "4,2"],
        ["dpaudit", "run", "--gpus", "2", "test_it.py"],
        ["dpaudit", "run", "--ranks", "1", "test_it.py"],
        ["pytest", "--dpaudit-gpus", "2", "test_it.py"],
    ],
    ids=["check", "run", "ranks", "pytest"],
)
def test_a_command_says_in_one_line_that_a_basic_name_is_missing(command, tmp_path):
    (tmp_path / "torch.py").write_text("def manual_seed(seed): pass")
    (tmp_path / "test_it.py").write_text("import torch; print('ran on', 'unaudited')")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(dpaudit.__file__).parents[1])])}
    done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, capture_output=True)
    printed = " ".join((done.stdout + done.stderr).decode().split())
    assert done.returncode and KNOWN_TO_WORK in printed, printed
    assert "Traceback" not in printed and "ran on unaudited" not in printed


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each name is removed in a forked process")
def test_each_name_is_removed_in_turn(auditor_errors):
    program = [sys.executable, str(Path(__file__).with_name("removals.py"))]
    # A process that has used CUDA cannot fork. Importing Lightning makes torch call device_count, which gets removed.
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    results = json.loads(subprocess.run(program, stdout=subprocess.PIPE, env=without_gpus, check=True).stdout)
    auditor_errors()  # the reports are checked for them below
    assert list(results["intact"].values()) == [PASSED] * 4
    assert results["imports"] == [{}, {}]

    assert all(outcome.get("raised") == "MissingName" or outcome == PASSED for outcome in results["basic"])

    assert 0 < len(results["required"]) <= 30
    for path, outcomes in results["required"].items():
        outcome = outcomes["data_parallel"]
        assert outcome["raised"] == "MissingName" and path in outcome["message"], outcome
        assert outcome["message"].endswith(KNOWN_TO_WORK) and "\n" not in outcome["message"]

    assert len(results["private"]) > 50 and len(results["patched"]) > 50
    for path, outcomes in results["private"].items():
        for outcome in outcomes.values():
            assert "verdict" in outcome and outcome["findings"] == [], (path, outcome)
            assert all(f"has no {path}" in text for _, text in outcome["not_checked"]), (path, outcome)
    for path, outcome in results["patched"].items():
        is_private = "._" in path.replace(".__", "")
        assert outcome.get("verdict") == "passed" and (is_private or outcome == PASSED), (path, outcome)

    def verdicts(path):
        return [outcome["verdict"] for outcome in results["private"][path].values()]

    # Of audit(), DataParallel training and DDP training, only the last depends on these. It uses no L1 loss.
    assert verdicts("torch.nn.parallel.DistributedDataParallel._pre_forward") == ["passed", "passed", "inconclusive"]
    assert verdicts("torch._C._nn.mse_loss") == ["passed", "passed", "inconclusive"]
    assert verdicts("torch._C._nn.l1_loss") == ["passed"] * 3
    assert len(results["private"]["torch._C._nn.l1_loss"]["ddp"]["not_checked"]) == 1
