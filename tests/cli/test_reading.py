"""The commands that need no torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dpaudit
from dpaudit import Finding, Report
from dpaudit.cli import output, show
from dpaudit.cli.parser import parse
from dpaudit.report.catalog import all_rules
from dpaudit.report.records import Call, Layer

REPORT = Report((Finding("scalar-gather", "warning", "[bold]loss[/bold] is a vector", path="output"),), (Call("Net"),))


@pytest.fixture(autouse=True)
def saved_report(in_empty_folder):
    Path("report.json").write_text(REPORT.to_json())


@pytest.mark.parametrize("words", ["--help", "--version", "check --help", "explain idle-replica", "show report.json"])
def test_torch_is_not_imported(python, words):
    result = python("-X", "importtime", "-m", "dpaudit", *words.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout
    assert "dpaudit.cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("words", "status"), [([], 1), (["--fail-on", "error"], 0), (["--ignore", "scalar-gather:output"], 0)]
)
def test_show_gives_the_reports_status(command, words, status):
    result = command("show", "report.json", *words)
    assert result.returncode == status
    assert ("warning[scalar-gather]: [bold]loss[/bold] is a vector" in result.stdout) == ("--ignore" not in words)


def test_show_writes_a_page_but_never_over_the_report(command):
    command("show", "report.json", "--html", "report.html")
    assert Path("report.html").read_text(encoding="utf-8") == REPORT.to_html()
    assert command("show", "report.json", "--html", "./report.json").returncode == 2
    assert Report.from_json(Path("report.json").read_text()) == REPORT


@pytest.mark.parametrize(
    ("words", "content"),
    [
        ("fit --json mine train.py", b'{"schema_version": 1, "zero_optimization": {"stage": 2}}'),
        ("run --json mine train.py", b"PK\x03\x04 a checkpoint"),
        ("compare --html mine train.py", b"#!/bin/sh\n"),
        ("show report.json --html mine", b"<!doctype html>\n<html><head><title>Our results</title>"),
    ],
)
def test_a_report_never_replaces_another_file(command, words, content):
    Path("mine").write_bytes(content)
    result = command(*words.split())
    assert result.returncode == 2 and "will not write over 'mine'" in result.stderr
    assert Path("mine").read_bytes() == content


def test_a_report_replaces_an_empty_file_or_an_earlier_report(command):
    Path("page").touch()
    assert [command("show", "report.json", "--html", "page").returncode for _ in range(2)] == [1, 1]
    assert parse(["run", "--json", "report.json", "train.py"]).json == Path("report.json").resolve()
    assert "name the same file" in command("run", "--json", "both", "--html", "both", "train.py").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/fd has links only there")
def test_a_stream_that_was_sent_to_a_file_gets_the_last_report():
    with open("sent.json", "w") as stream:
        path = parse(["run", "--json", f"/dev/fd/{stream.fileno()}", "train.py"]).json
        output.write(path, "interim"), output.write(path, "final")
    assert Path("sent.json").read_text() == "final" and sorted(os.listdir()) == ["report.json", "sent.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_show_reads_a_report_that_windows_saved_again(command, encoding):
    Path("report.json").write_text(REPORT.to_json(), encoding=encoding, newline="\r\n")
    assert "scalar-gather" in command("show", "report.json").stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read other.json"), (b"", "damaged"), (b"\x80\x02", "damaged"), (b"[]", "not a dpaudit report")],
)
def test_show_refuses_what_is_no_report(command, content, message):
    if content is not None:
        Path("other.json").write_bytes(content)
    result = command("show", "other.json")
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("value", ["9" * 400, "9" * 5000, "[" * 900 + "]" * 900, "[" * 200_000], ids=range(4))
def test_show_refuses_huge_numbers_and_deep_nesting_in_a_line(command, value):
    Path("report.json").write_text(REPORT.to_json().replace('"count": 1', f'"count": {value}'))
    result = command("show", "report.json", "--html", "report.html")
    assert result.returncode == 2 and "damaged" in result.stderr and len(result.stderr.splitlines()) == 1


def test_show_refuses_an_oversized_file(command, monkeypatch):
    monkeypatch.setattr(show, "MAX_REPORT_BYTES", 2**20)
    Path("data.json").write_text(json.dumps(list(range(2**18))))
    result = command("show", "data.json")
    assert result.returncode == 2 and "larger than 1 MiB" in result.stderr


def test_show_prints_a_layer_at_any_depth(command):
    Path("deep.json").write_text(Report(layers=(Layer("inner", "Linear", 2**60, (1,), (1,), 2),)).to_json())
    assert "inner (Linear)" in command("show", "deep.json").stdout


@pytest.mark.parametrize(
    ("words", "closed", "status"),
    [
        ("show report.json --html report.html", "stdout", 1),
        ("show report.json --fail-on error", "stdout", 0),
        ("show missing.json", "stderr", 2),
        ("explain", "stdout", 0),
        ("--help", "stdout", 0),
    ],
)
def test_a_closed_pipe_changes_neither_the_status_nor_the_files(words, closed, status):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer}
    result = subprocess.run([sys.executable, "-m", "dpaudit", *words.split()], **streams, timeout=120)
    os.close(writer)
    assert result.returncode == status and not result.stdout and not result.stderr
    assert Path("report.html").exists() == ("--html" in words)


def test_the_version_is_the_packages(command):
    assert command("--version").stdout == f"dpaudit {dpaudit.__version__}\n"


@pytest.mark.parametrize(
    "words", ["run --gpus 2 train.ipynb", "compare train.ipynb", "check train.ipynb:Net --input 2"]
)
def test_a_notebook_gets_one_line_on_what_to_do(command, words):
    Path("train.ipynb").write_text('{"cells": [], "nbformat": 4}')  # which is valid Python, and does nothing
    result = command(*words.split())
    assert result.returncode == 2 and "nbconvert" in result.stderr and len(result.stderr.splitlines()) == 1
    with pytest.raises(ValueError, match="is a notebook"):
        dpaudit.compare_script("train.ipynb")


def test_explain_has_a_page_for_every_rule_that_it_lists(command):
    listed = command("explain").stdout
    for name, rule in all_rules().items():
        assert name in listed
        assert command("explain", name).stdout.startswith(f"{name} ({rule.severity})")


@pytest.mark.parametrize("typed", ["error[non-batch-split]:", "NON_BATCH_SPLIT"])
def test_explain_takes_a_name_as_it_is_pasted(command, typed):
    assert command("explain", typed).stdout == command("explain", "non-batch-split").stdout


def test_explain_suggests_a_near_name(command):
    result = command("explain", "non-bach-split")
    assert result.returncode == 2
    assert "did you mean 'non-batch-split'" in result.stderr
