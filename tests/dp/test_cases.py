"""The labelled cases: the right rule first, at the right line, and silence on the twins."""

import json
from pathlib import Path

import pytest

import dpaudit
from dpaudit.core.batch import Batch
from dpaudit.dp.audit import audit_call
from dpaudit.dp.wrappers import target_of
from tests.dp.models import CASE_NAMES, FAULTY_CASES, build_case, load_case, loud

# No operation goes wrong at the marked line: it is a branch, a zip, a generator not yet read, or in the constructor.
NOT_LOCATED = {
    "keyword_mask_reaches_one_replica",
    "one_element_target_drops_images",
    "unused_head_gets_zero_gradient",
    "adjoint_solver_gets_no_parameters",
}
ALSO = {"mixing_behind_batchnorm": {"per-replica-norm"}}
RECORDED = [json.loads(line) for line in Path(__file__).with_name("recorded_h100.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", FAULTY_CASES)
def test_faulty_case(name):
    case, report = load_case(name), dpaudit.audit(**build_case(name, "faulty"))
    assert report.findings[0].rule in case.RULES, report
    assert report.ok == (getattr(case, "SEVERITY", None) == "info")
    assert set(loud(report)) <= case.RULES | ALSO.get(name, set()), "one cause gives one kind of finding"
    assert report.findings[0].help
    if "# culprit" in Path(case.__file__).read_text() and name not in NOT_LOCATED:
        assert "# culprit" in report.findings[0].location.source, report
    assert dpaudit.Report.from_json(report.to_json()) == report
    assert max(map(len, str(report).splitlines())) <= 80


@pytest.mark.parametrize("name", CASE_NAMES)
def test_mended_case(name):
    report = dpaudit.audit(**build_case(name, "mended"))
    assert report.ok and not report.not_checked, report


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda recorded: f"{recorded['case']}-{recorded['variant']}")
def test_emulator_does_what_an_h100_did(recorded):
    given = build_case(recorded["case"], recorded["variant"])
    batch = Batch(given["args"], given.get("kwargs", {}))
    found = audit_call(target_of(given["model"], given["replicas"], given.get("dim")), "", batch, {})
    assert (found.failure is not None) == (recorded["outcome"] == "raises")
    if "chunks" not in recorded:  # a device-side assert ended the recording
        return
    if found.failure:
        assert found.failure.error.split(":")[0] == recorded["error"].split(":")[0]
    scattered = set(map(str, batch.scattered()))
    inputs = [record for record in found.call.inputs if record.path.endswith("]") or record.path in scattered]
    chunks = [[list(shape) for shape in shapes if shape] for shapes in zip(*(r.chunks for r in inputs), strict=True)]
    assert [chunk for chunk in chunks if chunk] == [chunk for chunk in recorded["chunks"] if chunk]
    outputs = found.call.outputs
    assert [list(r.one_device_shape) for r in outputs if r.one_device_shape is not None] == recorded["single"]
    assert [list(r.shape) for r in outputs if r.shape is not None] == recorded.get("gathered", [])
