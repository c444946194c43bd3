"""The manual's examples run, and its generated parts are up to date."""

import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import dpaudit
from dpaudit.cli.parser import parse
from dpaudit.report import catalog

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "changelog.md")
WITH_OWN_TESTS = (README, ROOT / "docs/tutorial.md")


def text_of(page):
    """A page as this Python prints its findings: before 3.11, a frame does not know its method's class."""
    text = page.read_text()
    return text if sys.version_info >= (3, 11) else re.sub(r"(?<= in )\w+\.(?=forward)", "", text)


def python_in(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def code_blocks(text):
    return "".join(re.findall(r"^```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def run(*arguments, cwd=ROOT, status=0):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_in(page) and page not in WITH_OWN_TESTS], ids=lambda page: page.name
)
def test_examples_on_a_page_run(page, tmp_path):
    (tmp_path / "test_page.py").write_text(code := python_in(page))
    run(*(["-m", "pytest"] if "def test_" in code else []), "test_page.py", cwd=tmp_path)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_in(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    table = README.read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_every_command_in_the_manual_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^(?:torchrun .* -m |- run: )?dpaudit (\w+(?: .*)?)$", code_blocks(MANUAL), re.M)
    parsed = {parse(shlex.split(command, comments=True)).command for command in commands}
    assert parsed == {"run", "compare", "fit", "check", "show", "explain"}


@pytest.mark.parametrize("command", ["run", "compare", "fit", "check", "show"])
def test_every_option_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    options = set(re.findall(r"--[a-z][a-z-]*[a-z]\b(?!-)", capsys.readouterr().out.partition("options:")[2]))
    assert "--html" in options and [option for option in options if option not in MANUAL] == []


@pytest.mark.parametrize("name", ["audit", "assert_parallel_safe", "wrap", "compare_script", "fit_script"])
def test_the_manual_gives_the_real_signature(name):
    (shown,) = re.findall(rf"`(?:dpaudit\.)?{name}(\([^`]*\*,[^`]*\))`", MANUAL)
    documented, real = inspect.signature(eval(f"lambda {' '.join(shown[1:-1].split())}: None")), getattr(dpaudit, name)
    assert [(p.name, p.kind, p.default) for p in documented.parameters.values()] == [
        (p.name, p.kind, p.default) for p in inspect.signature(real).parameters.values()
    ]


def test_the_readme_shows_what_its_model_prints(tmp_path):
    (tmp_path / "model.py").write_text(python_in(README))
    script, shown = run("model.py", cwd=tmp_path), text_of(README)
    assert script.stdout in shown and f"```text\n{script.stderr}```" in shown
    assert re.search(r"^E  .*\n", shown, re.M)[0] in run("-m", "pytest", "model.py", cwd=tmp_path, status=1).stdout


def test_the_readme_shows_what_its_comparison_prints():
    command, shown = re.search(
        r"^```sh\ndpaudit (compare .*?)\n.*?^```text\n(.*?)^```", README.read_text(), re.S | re.M
    ).groups()
    printed = run("-m", "dpaudit", *command.split(), status=1).stderr.split()
    assert all(" ".join(line.split()) in " ".join(printed) for line in shown.splitlines())


def test_the_readme_quotes_the_tutorials_forecast():
    assert re.search(r"`(does not fit: .*)`", README.read_text())[1] in (ROOT / "docs/tutorial.md").read_text()


def test_the_demo_shows_a_fault_and_its_fix(capsys):
    runpy.run_path(str(ROOT / "examples/print_a_report.py"), run_name="__main__")
    faulty, mended = capsys.readouterr().out.split("With the batch first:")
    assert "non-batch-split" in faulty and "your code passed" in mended


def test_wrap_and_train_warns_on_the_last_batch():
    done = run("examples/wrap_and_train.py")
    assert "squeezed-batch" in done.stderr and "squeezed-batch" in done.stdout


def test_the_example_tests_pass():
    assert "2 passed" in run("-m", "pytest", "examples/test_parallel_safe.py").stdout


def test_the_rules_page_is_made_from_the_catalog():
    assert (ROOT / "docs/rules.md").read_text() == catalog.manual(), "run scripts/rules"
    for rule in catalog.all_rules().values():
        assert re.findall(r"\*\*(\w+)\.\*\*", rule.page) == ["Why", "Example", "Fix"], rule.name
