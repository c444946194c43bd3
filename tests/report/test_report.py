"""The printed and the stored report."""

import io
import json
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import dpaudit
from dpaudit.report.json_format import SCHEMA_VERSION
from dpaudit.report.records import Call, Finding, Layer, Location, NotChecked, TensorRecord
from tests.dp.models import Net

SAVED = Path(__file__).with_name("saved")

shapes = st.lists(st.integers(0, 10**6), max_size=4).map(tuple)
texts = st.text(max_size=30) | st.sampled_from(["[bold]x[/]", "[/nothing]", "\x1b[31m", "a" * 200, ":smile:"])


def several(strategy):
    return st.lists(strategy, max_size=3).map(tuple)


tensors = st.builds(
    TensorRecord, texts, st.none() | shapes, texts, several(st.none() | shapes), st.none() | st.integers(0, 3)
)
findings = st.builds(
    Finding,
    texts,
    st.sampled_from(["error", "warning", "info"]),
    texts,
    module=st.none() | texts,
    location=st.none() | st.builds(Location, texts, st.integers(1, 999), texts, texts),
    notes=several(texts),
    help=texts,
    ranks=several(st.integers(0, 7)),
)
reports = st.builds(
    dpaudit.Report,
    several(findings),
    several(st.builds(Call, texts, several(tensors), several(tensors))),
    several(st.builds(NotChecked, texts, texts, st.sampled_from(["limit", "inconclusive"]))),
    several(st.builds(Layer, texts, texts, st.integers(0, 3), shapes, st.none(), st.integers(0, 10**9))),
)


@given(reports)
def test_any_report_survives_json_and_prints_plainly_in_80_columns(report):
    assert dpaudit.Report.from_json(report.to_json()) == report
    assert "\x1b" not in str(report) and all(len(line) <= 80 for line in str(report).split("\n") if line.isascii())


def holds(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_a_saved_report_of_each_format_opens_whole(version):
    text = (SAVED / f"report_v{version}.json").read_text()
    report = dpaudit.Report.from_json(text)
    assert holds(json.loads(report.to_json()), json.loads(text))
    assert str(report) + "\n" == (SAVED / f"report_v{version}.txt").read_text()


def test_a_report_of_a_compared_script_from_before_0_2_opens_whole():
    text = (SAVED / "compared_script_v1.json").read_text()
    report = dpaudit.Report.from_json(text)
    assert holds(json.loads(report.to_json()), json.loads(text)) and report.steps and report.calls[0].mesh
    assert "Shards of" in str(report) and "Training, step by step" in report.to_html()
    assert dpaudit.Report.from_json(re.sub(r"\.0(?=,?\n)", "", text)) == report  # as jq writes whole numbers


@pytest.mark.parametrize("form", [str, dpaudit.Report.to_json, dpaudit.Report.to_html])
def test_a_report_names_the_release_that_made_it(form):
    assert dpaudit.__version__ in form(dpaudit.Report())
    unversioned = dpaudit.Report.from_json((SAVED / "report_v1.json").read_text())
    assert dpaudit.__version__ not in form(dpaudit.Report.from_json(unversioned.to_json()))
    assert "9.8.7" in form(dpaudit.Report.from_json(edited(lambda data: data.update(dpaudit_version="9.8.7"))))


def edited(change):
    data = json.loads((SAVED / "report_v1.json").read_text())
    change(data)
    return json.dumps(data)


@pytest.mark.parametrize(
    "text, words",
    [
        ('{"schema_version": 1, "findings": [', "JSON is damaged"),
        (b"\xff\x00\x80", "JSON is damaged"),
        ("[" * 100_000, "JSON is damaged"),
        ("[]", "no valid schema_version"),
        (edited(lambda data: data.update(schema_version=99)), "newer dpaudit"),
        (edited(lambda data: data.pop("findings")), "findings is missing"),
        (edited(lambda data: data["findings"][0].pop("rule")), r"findings\[0\].rule is missing"),
        (edited(lambda data: data["findings"][0].update(severity="fatal")), "should be one of error"),
        (edited(lambda data: data["calls"][0]["inputs"][0].update(shape="6")), "shape should be a list"),
    ],
    ids=range(9),
)
def test_damaged_or_newer_json(text, words):
    with pytest.raises(ValueError, match=words):
        dpaudit.Report.from_json(text)


def test_users_names_stay_text_and_colour_follows_the_console(monkeypatch):
    report = dpaudit.audit(Net(lambda self, x: {"[red]loss[/red]": x.sum()}), torch.randn(4, 2))

    def shown(**options):
        console = Console(file=io.StringIO(), width=80, **options)
        console.print(report)
        return console.file.getvalue()

    assert "[red]loss[/red]" in shown() and "\x1b" not in shown()
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "33m" in shown(force_terminal=True, color_system="standard")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "33m" not in shown(force_terminal=True, color_system="standard")


def test_a_report_holds_no_tensor_contents():
    x = torch.tensor([[31337.0, 1], [2, 3], [4, 5], [6, 7]])
    report = dpaudit.audit(Net(lambda self, x: (x - x.mean(), x.max())), x)
    assert len(report.findings) == 2 and "31337" not in report.to_json()


@pytest.mark.parametrize("ignore", [(), "cross-sample-op"])
def test_a_report_made_in_this_process_hides_a_token_in_a_line_of_source(ignore):
    model = Net(lambda self, x: x - x.mean() * len("hf_aB3aB3aB3aB3aB3aB3aB3aB3"))
    report = dpaudit.audit(model, torch.randn(4, 2), ignore=ignore)
    assert 'len("***")' in (*report.findings, *report.ignored)[0].location.source and "aB3" not in report.to_json()


@pytest.mark.skipif(os.name != "posix", reason="Windows keeps the working directory")
def test_a_line_prints_after_the_working_directory_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert str(Location("/project/train.py", 3)) == "/project/train.py:3"


def test_ranks_that_make_the_same_calls_share_a_table():
    inputs = [(TensorRecord("args[0]", (size, 2), "float32"),) for size in (4, 4, 3)]
    calls = tuple(Call("Net", own, rank=rank, runner="ddp", replicas=3) for rank, own in enumerate(inputs))
    headings = [line for line in str(dpaudit.Report(calls=calls)).splitlines() if line.startswith("Net on")]
    assert headings == ["Net on ranks 0 and 1 of 3, eval mode", "Net on rank 2 of 3, eval mode"]
