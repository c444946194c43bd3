"""Each suite is run once, by a pytest of its own, and its tests' outcomes are then looked at."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from types import FunctionType
from xml.etree import ElementTree

import pytest

import dpaudit
from dpaudit import pytest_plugin
from tests import warm

SUITES = Path(__file__).parent / "suites"
ROOT = Path(dpaudit.__file__).parent.parent


@dataclass
class Run:
    status: int
    output: str
    problems: dict  # for each test, its failures, errors and skips, each as its kind and its text

    def kinds(self, test):
        return [kind for kind, _ in self.problems[test]]

    def text(self, test):
        return "\n".join(text for _, text in self.problems[test])


def run_pytest(folder, *arguments, afresh=False):
    """The suites' files have no test_ prefix, so only these runs collect them."""
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    for file in SUITES.glob("*.py"):
        (folder / file.name.replace("early_", "")).write_text(file.read_text())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "120", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    words = ["-m", "pytest", "-p", "dpaudit.pytest_plugin", "--junitxml=out.xml", *arguments]
    options = {"cwd": folder, "env": environment, "timeout": 240}
    if afresh:
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    else:
        done = warm.run(*words, **options)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase") if (folder / "out.xml").exists() else ()
    problems = {}
    for case in cases:
        problems.setdefault(case.get("name"), []).extend((part.tag, part.text or "") for part in case)
    return Run(done.returncode, done.stdout + done.stderr, problems)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    arguments = ["existing.py", "at_import.py", "--continue-on-collection-errors", "--dpaudit-gpus", "3"]
    return run_pytest(tmp_path_factory.mktemp("audited"), *arguments, afresh=True)


@pytest.fixture(scope="module")
def opted_in(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("opted_in"), "opted_in.py", "existing.py")


@pytest.mark.parametrize(
    "test",
    [
        "test_conftest_saw_the_gpus",
        "test_sound",
        "test_sound_again",
        "test_after_the_faulty_ones",
        "test_expects_mixed_devices_to_raise",
        "test_expects_bad_input_to_raise",
        "test_ignored_by_mark",
        "test_never_fails",
        "test_audits_a_faulty_model_itself",
    ],
)
def test_sound_tests_run_on_the_gpus_and_pass(audited, test):
    assert audited.problems[test] == []


@pytest.mark.parametrize(
    ("test", "kind", "rule"),
    [
        ("test_faulty", "failure", "non-batch-split"),
        ("test_same_faulty_model", "failure", "non-batch-split"),
        ("test_in_a_unittest_case", "failure", "non-batch-split"),
        ("test_fault_in_setup", "failure", "non-batch-split"),
        ("test_fault_in_teardown", "error", "non-batch-split"),
        ("at_import", "error", "non-batch-split"),
        ("test_warning", "failure", "per-replica-norm"),
    ],
)
def test_findings_fail_a_test_once_with_the_report_alone(audited, test, kind, rule):
    assert audited.kinds(test) == [kind]
    assert audited.text(test).startswith("dpaudit: your code failed") and f"[{rule}]" in audited.text(test)
    assert audited.status == 1 and "pytest_plugin" not in audited.output and "pluggy/" not in audited.output


def test_a_skipped_subtest_hides_no_finding(audited):
    assert "error[non-batch-split]" in audited.text("test_with_a_skipped_subtest")


def test_an_inconclusive_audit_fails_its_test(audited):
    assert audited.kinds("test_never_split") == ["failure"]
    assert audited.text("test_never_split").startswith("dpaudit: the audit of your code is inconclusive")


def test_a_tests_own_outcome_stands(audited):
    assert audited.kinds("test_fails_by_itself") == ["failure"]
    assert "its own failure" in audited.text("test_fails_by_itself")
    assert re.search(r"its own failure.*-+ dpaudit -+\ndpaudit: your code failed", audited.output, re.DOTALL)
    assert audited.kinds("test_expected_to_fail") == audited.kinds("test_skips_after_a_fault") == ["skipped"]


def test_the_summary_says_what_was_audited_and_let_through(audited):
    assert re.search(r"audited \d+ calls in \d+ tests", audited.output)
    assert re.search(r"error\[non-batch-split\].*\(existing.py::test_never_fails\)", audited.output)
    assert re.search(r"not checked: torch.compile.*test_compiles", audited.output)


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "1"]], ids=["serial", "xdist"])
def test_ignore_and_fail_on(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    arguments = ["--dpaudit-gpus=3", "--dpaudit-ignore=non-batch-split:args[0]", "--dpaudit-fail-on=error", *workers]
    run = run_pytest(tmp_path, "existing.py::test_faulty", "existing.py::test_warning", *arguments)
    assert run.problems == {"test_faulty": [], "test_warning": []} and run.status == 0
    assert "audited 2 calls in 2 tests" in run.output and "warning[per-replica-norm]" in run.output


def test_the_projects_settings_apply(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.dpaudit]\ngpus = 3\nignore = ["non-batch-split"]\nfail-on = "error"'
    )
    run = run_pytest(tmp_path, "existing.py::test_faulty", "existing.py::test_warning")
    assert run.problems == {"test_faulty": [], "test_warning": []} and "1 finding ignored" in run.output


@pytest.mark.parametrize(("setting", "arguments"), [("gpus = 2", []), ("", ["--dpaudit-gpus=2"])])
def test_a_wrong_setting_is_a_usage_error_of_an_audited_run(tmp_path, setting, arguments):
    (tmp_path / "pyproject.toml").write_text(f'[tool.dpaudit]\nignore = ["lost-stat"]\n{setting}')
    run = run_pytest(tmp_path, "existing.py", *arguments)
    assert run.status == 4 and "pyproject.toml" in run.output and "did you mean 'lost-state'" in run.output


def test_a_run_without_data_parallel_says_so(tmp_path):
    run = run_pytest(tmp_path, "existing.py::test_conftest_saw_the_gpus", "--dpaudit-gpus=3")
    assert run.status == 0 and "nothing was audited" in run.output


def test_without_the_option_a_suite_is_left_alone(opted_in):
    assert opted_in.kinds("test_faulty") == ["skipped"]
    assert opted_in.problems["test_the_gpus_are_gone"] == []


def test_the_fixture_and_the_mark(opted_in):
    assert opted_in.problems["test_reads_the_report"] == opted_in.problems["test_marks_add_up"] == []
    for test in ("test_fixture_alone", "test_fixture_asked_for_late", "test_mark_alone"):
        assert opted_in.kinds(test) == ["failure"] and "error[non-batch-split]" in opted_in.text(test)


def test_a_wrong_mark_is_an_error_of_its_test(opted_in):
    assert opted_in.kinds("test_unknown_keyword") == opted_in.kinds("test_unknown_rule") == ["error"]
    assert "takes only the keywords gpus" in opted_in.text("test_unknown_keyword")
    assert "did you mean 'lost-state'" in opted_in.text("test_unknown_rule")


def test_an_assertion_shows_the_report_without_our_frames(opted_in):
    text = opted_in.text("test_assertion")
    assert "error[non-batch-split]" in text and "dpaudit.assert_parallel_safe(" in text
    assert not re.search(r"dpaudit[/\\]\S+\.py", text)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--dpaudit-gpus=0", "--dpaudit-gpus must be between 1 and 256"),
        ("--dpaudit-gpus=many", "invalid int value"),
        ("--dpaudit-ignore=lost-stat", "did you mean 'lost-state'"),
        ("--dpaudit-fail-on=info", "invalid choice"),
    ],
)
def test_wrong_options_are_usage_errors(tmp_path, argument, message):
    run = run_pytest(tmp_path, argument)
    assert run.status == 4 and message in run.output and "Traceback" not in run.output


def test_installing_the_package_registers_the_plugin():
    try:
        entries = distribution("dpaudit").entry_points
    except PackageNotFoundError:
        pytest.skip("dpaudit is not installed")
    assert [entry.value for entry in entries if entry.group == "pytest11"] == ["dpaudit.pytest_plugin"]


ONE_MARKED = "import pytest\ndef test_plain(): pass\n@pytest.mark.dpaudit(gpus=2)\ndef test_marked(): pass\n"


@pytest.mark.parametrize(
    "table", ['ignore = ["lost-stat"]', "gpu = 2", "ignore = [", "ignore = " + "[" * 5000], ids=range(4)
)
def test_a_wrong_setting_fails_only_the_tests_that_use_the_plugin(tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(f"[tool.dpaudit]\n{table}")
    (tmp_path / "marked.py").write_text(ONE_MARKED)
    run = run_pytest(tmp_path, "marked.py", "--noconftest", "-c", "pytest.ini", "-W", "error", afresh=True)
    assert run.problems["test_plain"] == [] and "[tool.dpaudit]" in run.text("test_marked")
    assert "dpaudit: nothing was audited" in run.output


def test_without_torch_only_the_tests_that_use_the_plugin_fail(tmp_path):
    (tmp_path / "no_torch.py").write_text("import sys\nsys.modules['torch'] = None")
    (tmp_path / "marked.py").write_text(ONE_MARKED)
    arguments = ["marked.py", "--noconftest", "-p", "no_torch"]
    run = run_pytest(tmp_path, *arguments, afresh=True)
    assert run.problems["test_plain"] == [] and "torch is not installed" in run.text("test_marked")
    run = run_pytest(tmp_path, *arguments, "--dpaudit-gpus=2", afresh=True)
    assert run.status == 4 and "torch is not installed" in run.output and "Traceback" not in run.output


def test_its_hooks_use_only_options_that_pluggy_before_1_has():
    classes = [value for value in vars(pytest_plugin).values() if isinstance(value, type)]
    members = [value for owner in (pytest_plugin, *classes) for value in vars(owner).values()]
    hooks = [
        member.pytest_impl for member in members if isinstance(member, FunctionType) and hasattr(member, "pytest_impl")
    ]
    assert {name for hook in hooks for name, value in hook.items() if value} == {"hookwrapper", "tryfirst", "trylast"}


def test_unused_it_imports_no_torch_and_prints_nothing(tmp_path):
    run = run_pytest(tmp_path, "unused.py", "--noconftest", "-q", "-W", "error", afresh=True)
    assert run.problems == {"test_nothing_heavy_is_imported": []}
    assert "dpaudit" not in run.output
