"""The three verdicts are the same wherever a report is judged or shown."""

import io
import json
import sys
import warnings

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.cli import main
from dpaudit.report.records import Call, Finding, NotChecked

CALLS = (Call("模型"),)
LIMIT, UNDECIDED = NotChecked("gradients", "no grad"), NotChecked("the values", "all are NaN", "inconclusive")
INFO, WARNING, ERROR = (Finding("lost-state", severity, "lost") for severity in ("info", "warning", "error"))


@pytest.mark.parametrize(
    "findings, skips, verdict, statuses",
    [
        ((), (), "passed", [0, 0, 0]),
        ((INFO,), (LIMIT,), "passed", [0, 0, 0]),
        ((INFO,), (LIMIT, UNDECIDED), "inconclusive", [2, 2, 0]),
        ((WARNING,), (), "failed", [1, 0, 0]),
        ((WARNING,), (UNDECIDED,), "failed", [1, 2, 0]),
        ((ERROR,), (UNDECIDED,), "failed", [1, 1, 0]),
    ],
)
def test_every_form_gives_the_same_verdict(findings, skips, verdict, statuses, tmp_path, capsys):
    report = dpaudit.Report(findings, CALLS, skips)
    stored = json.loads(report.to_json())
    assert (report.verdict, report.ok) == (stored["verdict"], stored["ok"]) == (verdict, verdict == "passed")
    headline = str(report).splitlines()[0]
    assert verdict in headline and "your code" in headline and f"<h1>{headline}</h1>" in report.to_html()
    (saved := tmp_path / "report.json").write_text(report.to_json())
    assert [main(["show", str(saved), "--fail-on", level]) for level in ("warning", "error", "never")] == statuses
    assert capsys.readouterr().out.startswith(headline)


def test_show_escapes_what_stdout_cannot_encode(tmp_path, monkeypatch):
    (saved := tmp_path / "report.json").write_text(dpaudit.Report(calls=CALLS).to_json())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="cp1252"))
    assert main(["show", str(saved)]) == 0 and rb"\u6a21\u578b" in written.getvalue()


def test_a_pass_says_what_was_compared():
    model, x = nn.Linear(2, 3), torch.randn(6, 2)
    compared = "compared Linear on 3 emulated replicas with one device"
    assert str(dpaudit.audit(model, x, replicas=3)).splitlines()[1] == compared
    dpaudit.wrap(model, deep=False)(x)
    assert str(dpaudit.get_report(model)).splitlines()[1] == "checked the shapes of Linear on 2 emulated replicas"
    dpaudit.unwrap(model)
    model.forward = lambda x: x.view(6, -1)[:, 1]  # raises in a replica
    assert str(dpaudit.audit(model, x, replicas=3)).splitlines()[1] == compared


@pytest.mark.parametrize("size, replicas", [(0, 2), (1, 2), (8, 1)])
def test_a_call_that_is_not_split_proves_nothing(size, replicas):
    model, x = nn.Linear(2, 3), torch.randn(size, 2)
    assert dpaudit.audit(model, x, replicas=replicas).verdict == "inconclusive"
    with pytest.raises(dpaudit.AuditError, match="no call of it was split"):
        dpaudit.assert_parallel_safe(model, x, replicas=replicas, batch_sizes=size or 1)
    assert not dpaudit.assert_parallel_safe(model, x, replicas=replicas, batch_sizes=size or 1, fail_on="never").ok


def test_a_sweep_that_splits_makes_up_for_an_example_of_one_sample():
    assert dpaudit.assert_parallel_safe(nn.Linear(2, 3), torch.randn(1, 2), replicas=2).ok


def test_wrap_warns_once_while_nothing_was_split():
    model = dpaudit.wrap(nn.Linear(2, 3), on_finding="raise")
    with pytest.warns(dpaudit.AuditWarning, match="inconclusive") as caught:
        model(torch.randn(1, 2))
        model.eval()(torch.randn(1, 2))
    assert len(caught) == 1 and dpaudit.get_report(model).verdict == "inconclusive"
    model(torch.randn(4, 2))
    assert dpaudit.get_report(model).ok
    dpaudit.unwrap(model)


def test_a_last_batch_of_one_sample_is_no_reason_for_doubt():
    with warnings.catch_warnings(), dpaudit.watch(gpus=2) as watcher:
        warnings.simplefilter("error", dpaudit.AuditWarning)
        net = nn.DataParallel(nn.Linear(2, 3).cuda())
        for size in (4, 1):
            net(torch.randn(size, 2))
    assert watcher.report.ok


def test_warnings_made_errors_do_not_replace_the_error_of_a_call():
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(4, 3)

    with warnings.catch_warnings(), dpaudit.watch(gpus=2) as watcher:
        warnings.simplefilter("error", dpaudit.AuditWarning)
        with pytest.raises(RuntimeError, match="invalid for input"):
            nn.DataParallel(Fixed(2, 3).cuda())(torch.randn(4, 2))
    assert watcher.report.verdict == "failed"
    assert "itself failed" not in str(watcher.report.not_checked)
