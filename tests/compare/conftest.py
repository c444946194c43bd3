import functools
from pathlib import Path

import pytest

from tests.compare import warm

SCRIPTS = Path(__file__).parent / "scripts"


def on_ranks(script, *args, **options):
    return warm.compare(SCRIPTS / script, *args, **{"ranks": 2, **options})[0]


loop = functools.partial(on_ranks, "loop.py")
habit = functools.partial(on_ranks, "habits.py")


def loud(report):
    return [finding for finding in report.findings if finding.severity != "info"]


def printed(report):
    """The report on one line, since where it wraps depends on the length of the script's path."""
    return " ".join(str(report).split())


def assert_equal(report, steps=None):
    """It passed, because steps were compared and found equal."""
    assert report.ok, report
    assert "equal one device's" in report.compared, report
    assert report.steps and not any(step.differs for step in report.steps)
    assert steps is None or report.compared.startswith(f"{steps} steps"), report
    assert not [skip for skip in report.not_checked if "step" in skip.what], report


def only(report, rule, *words, marked=None):
    """The one finding, which says these words and points at the line with this comment."""
    assert [finding.rule for finding in loud(report)] == [rule], report
    (finding,) = loud(report)
    for word in words:
        assert word in " ".join([finding.message, *finding.notes, finding.help]), report
    assert marked is None or finding.location.source.endswith(f"# {marked}"), report
    assert not report.undecided, report
    return finding


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
