"""The parts of scripts/test-install that need no install."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/test-install")))
PAGE = """
| Machine | torch | What ran |
| --- | --- | --- |
| laptop | 2.9 | with lightning 2.99 |
| server | 2.4.0 and 2.16.1, on Python 3.14 | all |
"""


@pytest.mark.parametrize("installed", ["2.9.1", "2.16", "2.16.0+cpu"])
def test_a_torch_older_than_the_docs_claim_fails(installed):
    with pytest.raises(SystemExit, match=r"claims 2\.16\.1"):
        script.check_torch(installed, PAGE)


@pytest.mark.parametrize("installed", ["2.16.1+cu130", "2.17.0a0", "3.0"])
def test_the_claimed_torch_or_a_later_one_passes(installed):
    assert script.check_torch(installed, PAGE) is None


def test_the_requirements_ask_for_the_claimed_torch():
    asked = re.search(r"^torch>=(\S+)", (ROOT / "scripts/requirements-newest.txt").read_text(), re.MULTILINE)[1]
    claimed = script.newest_claimed((ROOT / "docs/hardware.md").read_text())
    assert script.release_of(asked)[:2] >= script.release_of(claimed)[:2]


def test_the_examples_and_the_quick_tests_exist():
    assert {language for language, _, _ in script.readme_examples((ROOT / "README.md").read_text())} == {"python", "sh"}
    assert [path for path in script.QUICK_TESTS if not (ROOT / path).exists()] == []


def test_a_python_example_continues_those_before_it():
    examples = [("python", "x = 1\n", "a"), ("sh", "dpaudit run", "b"), ("python", "def test_x(): x\n", "c")]
    assert list(script.as_programs(examples)) == [
        ("python", "x = 1\n", "a"),
        ("dpaudit", "dpaudit run", "b"),
        ("pytest", "x = 1\ndef test_x(): x\n", "c"),
    ]
