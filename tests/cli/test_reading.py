"""The commands that need no torch."""

from pathlib import Path

import pytest

from dpaudit import Finding, Report
from dpaudit.report.catalog import all_rules
from dpaudit.report.records import Call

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
