"""One way for data to flow, and a small public surface."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import dpaudit

ROOT = Path(dpaudit.__file__).parent
MODULES = {
    ".".join(("dpaudit", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
# A folder imports only those that stand before it here.
FOLDERS = [
    *("report", "core", "observe", "sandbox", "isolation"),
    *("virtual", "ops", "dp", "distributed", "processes", "compare", "fit"),
    *("api", "cli", "pytest_plugin", "run", "__main__"),
]
# The same within compare/.
COMPARE_PARTS = [
    *("evidence", "rerun_evidence", "collecting", "folder", "capacity", "events", "record", "reference", "checks"),
    *("reruns", "reference_run", "entry_points", "solo", "rules", "rerun_driver", "driver"),
]


def imports(name):
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            full = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (found if found in MODULES else node.module for found in full)


def folder(name):
    return name.split(".")[1] if name.startswith("dpaudit.") else None


def test_there_are_no_import_cycles():
    graph = {name: set(imports(name)) & MODULES.keys() for name in MODULES if name != "dpaudit"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_every_folder_has_its_place_in_the_order():
    assert set(map(folder, MODULES)) - {None} == set(FOLDERS)


@pytest.mark.parametrize("importer", FOLDERS)
def test_folders_import_one_way(importer):
    """Imports inside functions count too."""
    used = {folder(imported) for name in MODULES if folder(name) == importer for imported in imports(name)}
    assert used - {None} <= set(FOLDERS[: FOLDERS.index(importer) + 1])


@pytest.mark.parametrize("importer", COMPARE_PARTS)
def test_the_parts_of_compare_import_one_way(importer):
    def part(name):
        return name.split(".")[2] if name.startswith("dpaudit.compare.") else None

    assert set(map(part, MODULES)) - {None} == set(COMPARE_PARTS)
    used = {part(imported) for name in MODULES if part(name) == importer for imported in imports(name)}
    assert used - {None} <= set(COMPARE_PARTS[: COMPARE_PARTS.index(importer) + 1])


def test_rules_and_reports_do_not_import_torch():
    names = [name for name in MODULES if {"rules", "evidence", "report"} & set(name.split("."))]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(names)}; sys.exit('torch' in sys.modules)"], check=True
    )


def test_no_private_torch_name_is_read_directly():
    """They are declared in core/torch_private, whose lookups survive their removal."""

    def private_uses(name):
        dotted = [
            ast.unparse(node)
            for node in ast.walk(ast.parse(MODULES[name].read_text()))
            if isinstance(node, ast.Attribute)
        ]
        return [
            found
            for found in (*dotted, *imports(name))
            if found.startswith(("torch.", "nn.", "dist.")) and "._" in found.partition("(")[0].replace(".__", "")
        ]

    assert {name: uses for name in MODULES if (uses := private_uses(name))} == {}


def test_no_logic_reads_the_text_of_findings_or_skips():
    def reads_text(node):
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Attribute) and node.attr in ("startswith", "endswith"):
            operands = [node.value]
        else:
            return False
        return any(getattr(operand, "attr", "") in ("what", "reason", "message") for operand in operands)

    trees = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
    assert [(name, node.lineno) for name in trees for node in ast.walk(trees[name]) if reads_text(node)] == []


def test_the_public_names():
    functions = "assert_parallel_safe audit compare_devices compare_script fit_script get_report unwrap watch wrap"
    assert dir(dpaudit) == f"AuditError AuditWarning DataParallel Finding Report {functions}".split()
    assert all(getattr(dpaudit, name).__doc__ for name in dir(dpaudit))
