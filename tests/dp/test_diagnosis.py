"""The verdicts of the DataParallel rules, from evidence records alone: no model runs."""

import importlib.util
import random

import pytest

from dpaudit.core.frames import Spot
from dpaudit.core.paths import ARGS, OUTPUT
from dpaudit.core.tolerances import ENOUGH_FOR_NORM
from dpaudit.dp.evidence import (
    AutocastChange,
    ChunkNorm,
    Departure,
    Evidence,
    Failure,
    GradientGap,
    Misplaced,
    Output,
    ParametersRead,
    Part,
    StateWrite,
    WrongCut,
)
from dpaudit.dp.rules import diagnosis
from dpaudit.report.records import Call, Location, NotChecked, TensorRecord


def line(number):
    return Spot(Location("model.py", number), operation="mean")


def tensor(*shape, on_host=False):
    return Part("tensor", "Tensor", shape, on_host=on_host)


def rows_of(position, size, *chunks):
    return TensorRecord(str(ARGS / position), (size, 3), "float32", tuple(rows and (rows, 3) for rows in chunks))


def evidence(inputs=None, compared=True, **fields):
    """By default, eight samples that two replicas got right."""
    call = Call("Net", inputs or (rows_of(0, 8, 4, 4),), replicas=2)
    return Evidence(call, rows=(4, 4), compared=compared, **fields)


def returning(part, relation="unknown", whole=None, **fields):
    return evidence(outputs=(Output(OUTPUT, (part, part), whole or part, relation, **fields),))


def caused_by(*causes):
    return evidence(causes=causes)


def departure(kind, number=1):
    return Departure(kind, line(number), replica=1, rows=4, size=8)


def cut(kind, **fields):
    return evidence(cuts=(WrongCut(ARGS / 0, kind, "measured", axis=1),), **fields)


def stray_mask(number):
    return Misplaced(line(number), 1, "two devices", "cuda:0", "mask")


def verdict(measured, ignore=()):
    return ", ".join(f"{finding.severity} {finding.rule}" for finding in diagnosis.findings(measured, ignore))


CRASH = Failure("replica", "RuntimeError: boom", line(9), 1)

VERDICTS = {
    "right rows": (returning(tensor(4, 3), "equal", tensor(8, 3), is_right=True), ""),
    "joined on the batch axis": (returning(tensor(4, 3), "joined", tensor(8, 3), axis=0), ""),
    "cut along time": (cut("axis"), "error non-batch-split"),
    "a wrong cut from shapes alone": (cut("axis", compared=False), "warning non-batch-split"),
    "a table is cut": (cut("shared"), "error shared-input-split"),
    "samples are not cut": (cut("unsplit"), "error unsplit-input"),
    "one input makes fewer chunks": (evidence((rows_of(0, 8, 4), rows_of(1, 1, 1))), "error dropped-samples"),
    "a replica lacks an input": (evidence((rows_of(0, 8, 4, 4), rows_of(1, 1, 1, None))), "error empty-replica"),
    "a batch of one": (evidence((rows_of(0, 1, 1),)), "info idle-replica"),
    "samples mix": (caused_by(departure("mixing")), "error cross-sample-op"),
    "a fixed size": (caused_by(departure("size")), "error fixed-batch-size"),
    "a squeeze": (caused_by(departure("squeeze")), "error squeezed-batch"),
    "small norm chunks": (caused_by(ChunkNorm(line(1), 1, ENOUGH_FOR_NORM - 1, 0.1, 4, 8)), "warning per-replica-norm"),
    "large norm chunks": (caused_by(ChunkNorm(line(1), 1, ENOUGH_FOR_NORM, 0.1, 4, 8)), "info per-replica-norm"),
    "a lost counter": (caused_by(StateWrite("step", "carried")), "error lost-state"),
    "a scratch attribute": (caused_by(StateWrite("hidden", "scratch")), "info lost-state"),
    "a shared list": (caused_by(StateWrite("log", "clobbered")), "error shared-state"),
    "one stray tensor on two lines": (caused_by(stray_mask(1), stray_mask(2)), "error foreign-tensor"),
    "parameters() in a replica": (caused_by(ParametersRead(line(1), CRASH)), "error replica-parameters"),
    "another autocast dtype": (caused_by(AutocastChange("bfloat16", "float16")), "warning autocast-changed"),
    "other gradients": (caused_by(GradientGap(("weight",), 0.5)), "error gradient-mismatch"),
    "zeros for no gradient": (caused_by(GradientGap(("weight",), None)), "info gradient-mismatch"),
    "a mean loss": (returning(tensor(), "mean"), "warning scalar-gather"),
    "a loss over uneven chunks": (returning(tensor(), "weighted", gap=0.1), "warning biased-mean"),
    "joined on another axis": (returning(tensor(5, 4), "joined", tensor(5, 8), axis=1), "error unexpected-concat"),
    "padded by each replica": (returning(tensor(4, 2), "padded", tensor(8, 3), axis=0), "error ragged-gather"),
    "a string": (returning(Part("text", "str")), "error ungatherable-output"),
    "a CPU tensor": (returning(tensor(4, on_host=True)), "error ungatherable-output"),
    "a crash with no cause": (evidence(failure=CRASH), "error output-mismatch"),
    "a crash with a cause": (evidence(failure=CRASH, causes=(departure("size"),)), "error fixed-batch-size"),
    "a crash beside an info": (
        evidence(failure=CRASH, causes=(StateWrite("hidden", "scratch"),)),
        "info lost-state, error output-mismatch",
    ),
    "gather raises": (evidence(failure=Failure("gather", "TypeError")), "error ungatherable-output"),
    "scatter comes first": (
        cut("shared", causes=(departure("mixing"),)),
        "error shared-input-split, error cross-sample-op",
    ),
}


@pytest.mark.parametrize(("measured", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_the_verdict(measured, expected):
    assert verdict(measured) == expected


@pytest.mark.parametrize("seed", range(5))
def test_writes_make_one_finding_for_each_line(seed):
    lines = random.Random(seed).choices(range(1, 6), k=8)
    writes = [StateWrite(f"layer{index}.step", "carried", line(number)) for index, number in enumerate(lines)]
    findings = diagnosis.findings(caused_by(*writes))
    assert [finding.location.line for finding in findings] == list(dict.fromkeys(lines))
    assert {finding.model for finding in findings} == {"Net"}


def test_another_random_draw_adds_only_new_serious_findings():
    other = caused_by(departure("mixing", 2), departure("size", 1), departure("squeeze", 3), StateWrite("x", "scratch"))
    measured = evidence(causes=(departure("mixing", 1),), alternatives=(("when a random draw is low", other),))
    assert verdict(measured) == "error cross-sample-op, error squeezed-batch"
    assert diagnosis.findings(measured)[1].notes[-1] == "this happens only when a random draw is low"


def test_an_ignored_cause_still_explains_its_crash():
    class IgnoredRule:
        def __contains__(self, finding):
            return finding.rule == "fixed-batch-size"

    assert verdict(evidence(failure=CRASH, causes=(departure("size"),)), IgnoredRule()) == ""


def test_a_line_inside_torch_is_shown_as_the_call():
    in_torch, call = Spot(Location(importlib.util.find_spec("torch").origin, 1)), Location("train.py", 7)
    (finding,) = diagnosis.findings(evidence(causes=(StateWrite("step", "carried", in_torch),), called_at=call))
    assert finding.location == call


def test_a_subclass_gather_is_not_checked_and_not_blamed():
    loss, skipped = Output(OUTPUT, (tensor(), tensor()), tensor(), "mean"), NotChecked("gradients", "a reason")
    measured = evidence(outputs=(loss,), custom_gather=True, not_checked=(skipped,))
    assert verdict(measured) == ""
    assert [entry.what for entry in diagnosis.not_checked(measured)] == ["gradients", "the gather of output"]
