"""[tool.dpaudit], comments that accept a finding, and what a command prints."""

import io
from pathlib import Path

import pytest
import torch

import dpaudit
from dpaudit.cli import output
from dpaudit.cli.parser import parse
from dpaudit.report.records import Call, Finding, Location, NotChecked, TensorRecord

MODEL = """
    from torch import nn

    class Net(nn.Module):
        def forward(self, x):
            return x - x.mean(0)  {comment}
"""


def check(command, write, comment="", *words):
    return command("check", f"{write('centred.py', MODEL.format(comment=comment))}:Net", "--input", "6,2", *words)


def test_the_nearest_table_gives_defaults_and_options_replace_them(write, monkeypatch):
    write("pyproject.toml", '[tool.dpaudit]\nignore = ["idle-replica"]\nfail-on = "error"\ngpus = 4\nranks = 2')
    write("inner/pyproject.toml", "[damaged, and not about us")
    monkeypatch.chdir("inner")
    args = parse(["run", "train.py"])
    assert (args.ignore, args.fail_on, args.gpus, args.ranks) == (["idle-replica"], "error", 4, 2)
    args = parse(["compare", "--gpus", "2", "--fail-on", "warning", "--ignore", "lost-state", "train.py"])
    assert (args.ignore, args.fail_on, args.gpus) == (["idle-replica", "lost-state"], "warning", 2)
    assert parse(["check", "m.py:Net", "--input", "2"]).replicas == 4


@pytest.mark.parametrize(
    "table, words",
    [
        ("fail_on = 'error'", "unknown key 'fail_on'; did you mean 'fail-on'?"),
        ("colour = true", "the keys are ignore, fail-on"),
        ("ignore = ['lost-stat']", "did you mean 'lost-state'"),
        ("ignore = 'lost-state'", "must be a list"),
        ("ignore = [3]", "takes rule names"),
        ("fail-on = 'info'", "must be one of"),
        ("gpus = 0", "between 1 and 256"),
        ("gpus = '4'", "must be an int"),
        ("gpus = ", "Invalid value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(command, write, table, words):
    write("pyproject.toml", f"[tool.dpaudit]\n{table}")
    result = command("show", "report.json")
    assert result.returncode == 2 and words in result.stderr and "pyproject.toml" in result.stderr


def test_a_setting_accepts_a_finding_and_the_report_counts_it(command, write):
    write("pyproject.toml", '[tool.dpaudit]\nignore = ["cross-sample-op"]')
    result = check(command, write, "", "--json", "report.json")
    assert result.returncode == 0 and "(1 ignored" in result.stdout.splitlines()[0]
    assert [found.rule for found in dpaudit.Report.from_json(Path("report.json").read_text()).ignored] == [
        "cross-sample-op"
    ]


@pytest.mark.parametrize(
    "comment, status, words",
    [
        ("# dpaudit: ignore[cross-sample-op]", 0, "1 ignored"),
        ("# noqa: E501  #dpaudit:ignore[lost-state, cross-sample-op] as in the paper", 0, "1 ignored"),
        ("# dpaudit: ignore[lost-state]", 1, "1 error"),
        ("# dpaudit: ignore[cross-sample]", 1, "no effect: unknown rule 'cross-sample'; did you mean"),
        ("# dpaudit ignore[cross-sample-op]", 1, "write # dpaudit: ignore[cross-sample-op]"),
        ("# dpaudit: disable=cross-sample-op", 1, "write # dpaudit: ignore[cross-sample-op]"),
        ("# dpaudit: ignore", 1, "write # dpaudit: ignore[cross-sample-op]"),
    ],
)
def test_a_comment_accepts_the_rules_that_it_names(command, write, comment, status, words):
    result = check(command, write, comment)
    assert result.returncode == status and words in result.stdout


def test_a_fault_of_the_whole_call_is_accepted_at_the_call():
    with dpaudit.watch(gpus=4) as watcher:
        torch.nn.DataParallel(torch.nn.Tanh())(torch.randn(5, 2))  # dpaudit: ignore[idle-replica]
    assert not watcher.report.findings and len(watcher.report.ignored) == 1


def test_a_run_counts_what_its_processes_ignored(run, write):
    call = "import torch\nnn.DataParallel(Net())(torch.randn(6, 2))\n"
    result = run("--gpus", 2, write("train.py", MODEL.format(comment="# dpaudit: ignore[cross-sample-op]"), call))
    report = result.stderr[result.stderr.index("dpaudit: ") :]  # before it, torch 2.4 warns of its own deprecated call
    assert result.returncode == 0 and "(1 ignored" in report and len(report.splitlines()) == 3


def printed(report, brief):
    output.show(report, stream := io.StringIO(), brief=brief)
    return stream.getvalue().splitlines()


CALLS = tuple(Call(name, (TensorRecord("args[0]", (4, 2), "float32", ((2, 2), (2, 2))),)) for name in ("G", "D"))


def test_a_brief_pass_takes_a_few_lines():
    skips = tuple(NotChecked(f"check {number}", "it does not apply") for number in range(9))
    report = dpaudit.Report((Finding("idle-replica", "info", "one is idle", help="more"),), CALLS, skips)
    lines = printed(report, brief=True)
    assert len(lines) == 7 and "info[idle-replica]" in lines[2] and "7 more; --verbose" in lines[-2]
    assert lines[-1] == f"audited with dpaudit {dpaudit.__version__}"
    assert sum("per replica" in line for line in printed(report, brief=False)) == 2


def test_a_log_has_no_padding_or_wrapping_and_only_the_shapes_that_matter(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    message = "a long message " * 9 + "ends"
    found = Finding(
        "non-batch-split", "error", message, "args[0]", None, Location("m.py", 1), ("a", "a note"), model="D"
    )
    lines = printed(dpaudit.Report((found,), CALLS), brief=True)
    assert f"error[non-batch-split]: {message}" in lines and all(line == line.rstrip() for line in lines)
    assert [line[0] for line in lines if "dim=0" in line] == ["D"]
