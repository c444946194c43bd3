"""--quick on whole scripts, and what a terminal shows meanwhile."""

import os
import pty
import time
from argparse import Namespace
from pathlib import Path

import pytest

from dpaudit import Report
from dpaudit.cli import progress

SCRIPT = Path(__file__).parent / "scripts/long_training.py"


@pytest.mark.parametrize(
    ("words", "rules"),
    [
        (["run", SCRIPT], []),
        (["run", "--ranks", 2, SCRIPT, "--faulty"], ["stale-shuffle"]),
        (["compare", "--ranks", 2, SCRIPT], []),
    ],
    ids=["run", "ranks", "compare"],
)
def test_the_first_epochs_and_the_last_leave_the_checkpoint_alone(command, words, rules):
    Path("model.pt").write_text("a week of training")
    result = command(words[0], "--quick", "--gpus", 2, "--json", "report.json", *words[1:])
    report = Report.from_json(Path("report.json").read_text())
    assert [finding.rule for finding in report.findings if finding.severity != "info"] == rules, result.stderr
    assert result.returncode == len(rules), result.stderr
    assert [line.split()[1::3] for line in result.stdout.splitlines()] == [
        [epoch, "0.weight"] for epoch in ("0", "1", "299")
    ]
    assert "4 of the 7 batches in the loop at long_training.py" in " ".join(map(str, report.not_checked))
    assert (Path("model.pt").read_text(), sorted(os.listdir())) == ("a week of training", ["model.pt", "report.json"])


def test_a_file_that_is_opened_before_torch_is_imported_stays_too(run_afresh, write):
    write("log.txt", "a week of training")
    script = write("train.py", "print('new', file=open('log.txt', 'w'))\nimport torch\nprint(open('log.txt').read())")
    assert run_afresh("--quick", script).stdout.split() == ["new"]
    assert Path("log.txt").read_text() == "a week of training"


def test_progress_goes_above_the_line_that_the_script_is_drawing(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "FIRST", 0.01)
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stderr)
        with progress.Progress(Namespace(json=None)):
            shown = os.read(screen, 4096).decode()
    os.close(screen)
    assert shown.startswith("\x1bD\x1b[A\x1b7\x1b[L\rdpaudit: ")
    assert "no parallel model yet\x1b8\x1b[B" in shown


def test_a_log_file_gets_no_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST", 0.01)
    with progress.Progress(Namespace(json=None)):
        time.sleep(0.05)
    assert not capsys.readouterr().err
