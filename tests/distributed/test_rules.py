"""The rules on tables of evidence, without torch and without running a job."""

from dataclasses import replace

import pytest

from dpaudit.distributed.evidence import (
    BatchNormLayer,
    Branch,
    Buffer,
    Clip,
    Collective,
    CollectiveLog,
    File,
    Gather,
    Group,
    Loss,
    Model,
    NamedPart,
    Operation,
    Pass,
    RandomDraw,
    Rank,
    UnsyncedStep,
    UnusedParameters,
    WeightSketch,
    pack,
)
from dpaudit.distributed.rules import judge
from dpaudit.report.records import Location

LINE, OTHER_LINE = Location("train.py", 10), Location("train.py", 20)
NET = Model("Net", (0, 1))
WORLD = Group("0", (0, 1))


def job(*ranks):
    """Each argument has one rank's fields."""
    defaults = {"status": "finished", "models": (NET,)}
    return {number: Rank(number, len(ranks), **defaults | fields) for number, fields in enumerate(ranks)}


def findings(evidence, **options):
    return [f"{finding.severity} {finding.rule}" for finding in judge(evidence, **options).findings]


def model(**fields):
    return {"models": (replace(NET, **fields),)}


def trained(*values, settings="", **fields):
    """A model whose one weight has these values before successive steps."""
    weights = (
        WeightSketch(step + 1, 0, step, ("weight",), ("",), ((value, 1.0),), 1.0, settings)
        for step, value in enumerate(values)
    )
    return model(weights=tuple(weights), **fields)


def calls(*names, initiator="call", group=WORLD, **fields):
    kept = tuple(Collective(number, Operation(initiator, name, "", name, (LINE,))) for number, name in enumerate(names))
    return {"logs": (CollectiveLog(group, len(kept), kept),), "last_group": group, **fields}


def epochs(*orders, **fields):
    """Whole training passes over a dataset of 32 samples."""
    whole = {"sampler": "Sampler", "dataset_digest": "d", "size": 32, "batch_size": 4, "ended": True, "complete": True}
    whole |= {"trained": True, "fed": ("Net",), **fields}
    passes = (
        Pass("loader", number, LINE, samples=len(order), indices=pack(order), order=pack(order), **whole)
        for number, order in enumerate(orders)
    )
    return {"passes": tuple(passes)}


def quick_epochs(*orders):
    """Passes of which --quick has kept the first two batches, and another number of later ones each time."""
    passes = epochs(*orders, shuffles=True)["passes"]
    kept = (
        replace(seen, batches=4 - number, head=pack(order[:8]), order=pack([*order[: 12 - 4 * number], *order[-4:]]))
        for number, (seen, order) in enumerate(zip(passes, orders, strict=True))
    )
    return {"passes": tuple(kept)}


def loss(count, share, short_batch=False):
    return {"losses": (Loss("Net", "cross_entropy", LINE, 1, 0, count, share, short_batch),), **model(syncs=1)}


def draws(*digests, is_mask=False):
    drawn = (RandomDraw("Net", LINE, step, (4, 2), digest, is_mask, None) for step, digest in enumerate(digests))
    return {"draws": tuple(drawn)}


def gather(gradient, reinserted):
    return {"gathers": (Gather("all_gather", LINE, OTHER_LINE, (0, 1), False, reinserted, gradient),)}


def buffer(value):
    return {"buffers": (Buffer("key", "Net.center", LINE, 2, (value, 1.0)),)}


def clip(norm, exceeds_limit):
    return {"clips": (Clip("Net", LINE, 1, norm, exceeds_limit),)}


def file(identity):
    return {"files": (File(identity, "last.pt", LINE, True),)}


def batch_norm(samples):
    return model(norm=BatchNormLayer("norm", LINE, samples), norms=1)


def unused(certain):
    return UnusedParameters(("head.weight",), 1, NamedPart("head", LINE), 1, certain)


LOW, HIGH = range(16), range(16, 32)
CASES = {
    "equal weights": (trained(1, 2, 3), trained(1, 2, 3), []),
    "weights within rounding": (trained(1, 2, 3), trained(1, 2, 3 + 1e-6), []),
    "weights apart": (trained(1, 2, 3), trained(1, 2, 3.001), ["error rank-drift"]),
    "weights apart once, then equal": (trained(1, 2, 3), trained(1, 2.5, 3), []),
    "weights averaged by hand": (trained(1, 2, 3, averaged=True), trained(1, 2.5, 4), []),
    "no wrapper": (trained(1, 2, kind="plain"), trained(1, 3, kind="plain"), ["warning rank-drift"]),
    "unused parameter hides its drift": (trained(1, 2, unused=unused(True)), trained(1, 3), ["error unused-parameter"]),
    "parameter that may yet be used": (model(unused=unused(False)), {}, []),
    "same collectives": (calls("all_reduce"), calls("all_reduce"), []),
    "other collectives": (calls("all_reduce"), calls("barrier"), ["error collective-mismatch"]),
    "a rank that is only behind": (calls("barrier", "barrier"), calls("barrier", status="running"), []),
    "a step too many": (calls("gradients", initiator="step", status="running", idle=True), {}, ["error uneven-steps"]),
    "disjoint shards": (epochs(LOW), epochs(HIGH), []),
    "same shards": (epochs(LOW), epochs(LOW), ["error duplicate-data"]),
    "overlapping shards": (epochs(LOW), epochs(range(8, 24)), ["error duplicate-data"]),
    "new shuffle": (epochs(LOW, LOW[::-1], shuffles=True), epochs(HIGH, HIGH[::-1], shuffles=True), []),
    "no shuffle": (epochs(LOW, LOW), epochs(HIGH, HIGH), []),
    "stale shuffle": (epochs(LOW, LOW, shuffles=True), epochs(HIGH, HIGH, shuffles=True), ["warning stale-shuffle"]),
    "stale shuffle under --quick": (quick_epochs(LOW, LOW), quick_epochs(HIGH, HIGH), ["warning stale-shuffle"]),
    "new shuffle under --quick": (quick_epochs(LOW, LOW[::-1]), quick_epochs(HIGH, HIGH[::-1]), []),
    "means over equal counts": (loss(10, 1.0), loss(10, 1.0), []),
    "means over other counts": (loss(10, 1.0), loss(30, 1.0), ["warning biased-mean"]),
    "means over close counts": (loss(100, 1.0), loss(105, 1.0), ["info biased-mean"]),
    "means of a short last batch": (loss(2, 1.0), loss(1, 1.0, short_batch=True), ["info biased-mean"]),
    "means weighted by count": (loss(10, 0.5), loss(30, 1.5), []),
    "other draws": (draws(1, 2), draws(3, 4), []),
    "same draws": (draws(1, 2), draws(1, 2), ["warning shared-randomness"]),
    "same masks": (draws(1, 2, is_mask=True), draws(1, 2, is_mask=True), ["info shared-randomness"]),
    "fixed noise": (draws(1, 1), draws(1, 1), []),
    "detached gather": (gather(1.0, False), gather(1.0, False), ["error detached-gather"]),
    "own part put back, same loss": (gather(1.0, True), gather(1.0, True), ["info detached-gather"]),
    "own part put back, other losses": (gather(1.0, True), gather(2.0, True), ["error detached-gather"]),
    "buffers within rounding": (buffer(1.0), buffer(1.0001), []),
    "buffers apart": (buffer(1.0), buffer(1.1), ["warning state-mismatch"]),
    "clipped by one norm": (clip(2.0, True), clip(2.0, True), []),
    "clipped by shard": (clip(2.0, True), clip(0.5, False), ["error gradient-mismatch"]),
    "shards under the limit": (clip(0.2, False), clip(0.5, False), ["info gradient-mismatch"]),
    "a file each": (file("a"), file("b"), []),
    "one file": (file("a"), file("a"), ["warning shared-file"]),
    "small batch norm": (batch_norm(15), batch_norm(16), ["warning per-replica-norm"]),
    "large batch norm": (batch_norm(16), batch_norm(16), ["info per-replica-norm"]),
}


@pytest.mark.parametrize("case", CASES)
def test_findings_whichever_rank_is_which(case):
    first, second, expected = CASES[case]
    assert sorted(set(findings(job(first, second)))) == expected
    assert sorted(set(findings(job(second, first)))) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"unsynced": UnsyncedStep("no_sync", LINE)}, "no_sync()"),
        ({"unsynced": UnsyncedStep("bypass", LINE)}, "without calling the DDP wrapper"),
        ({"loaded_at": LINE}, "rank 1 loaded a state dict"),
        ({"unmanaged": (NamedPart("weight", LINE),)}, "became trainable"),
        ({"settings": "(lr=0.1)", "stepped_at": LINE}, "the optimizer's settings"),
    ],
)
def test_drift_names_its_cause_and_line(fields, words):
    (finding,) = judge(job(trained(1, 2), trained(1, 3, **fields))).findings
    assert words in finding.notes[0]
    assert finding.location == LINE


@pytest.mark.parametrize(("steps", "expected"), [(5, []), (40, ["error rank-drift"])])
def test_a_running_job_gets_time_to_average_its_weights(steps, expected):
    assert findings(job(trained(1, *[2] * steps), trained(1, *[3] * steps)), provisional=True) == expected


@pytest.mark.parametrize("error", ["RuntimeError: Timed out waiting", "ValueError: bad timeout", "RuntimeError: 超时"])
@pytest.mark.parametrize(("past_timeout", "expected"), [(True, ["error collective-mismatch"]), (False, [])])
def test_a_timeout_is_told_by_the_time_waited_and_not_by_the_message(error, past_timeout, expected):
    failed = calls("barrier", status="failed", error=error, location=LINE, past_timeout=past_timeout)
    assert findings(job({"status": "running", "location": OTHER_LINE}, failed)) == expected


def test_ranks_that_wait_in_different_groups_are_a_deadlock():
    waiting = (calls("barrier", group=Group(name, (0, 1)), status="running", idle=True, location=LINE) for name in "ab")
    assert findings(job(*waiting)) == ["error collective-mismatch"]


@pytest.mark.parametrize(("status", "is_undecided"), [("finished", False), ("failed", True), ("lost", True)])
def test_a_rank_that_did_not_finish_leaves_the_job_undecided(status, is_undecided):
    assert bool(judge(job({}, {"status": status})).undecided) == is_undecided


@pytest.mark.parametrize(
    ("options", "is_undecided"),
    [({}, True), ({"provisional": True}, False), ({"provisional": True, "asked": True}, True)],
)
def test_a_rank_without_evidence_is_missed_once_it_is_due(options, is_undecided):
    assert bool(judge({0: Rank(0, 2, "finished")}, **options).undecided) == is_undecided


def behind(name, *branches):
    """A rank that came to its collective through these (line, source, is_taken)."""
    path = tuple(Branch(Location("train.py", line, "", source), is_taken) for line, source, is_taken in branches)
    return {"logs": (CollectiveLog(WORLD, 1, (Collective(0, Operation("call", name, "", name, (LINE,), path)),)),)}


@pytest.mark.parametrize(
    "zero, other, note",
    [
        (
            [(3, "if log:", True), (5, "if best:", True)],
            [(3, "if log:", True)],
            "seem to diverge at train.py:5, `if best:`",
        ),
        ([(3, "if log:", True), (5, "if best:", True)], [(5, "if best:", False)], "ranks diverge at train.py:5"),
        ([(3, "if log:", True), (5, "if rank:", False)], [], "`if rank:`: it is false on rank 0, and rank 1 took"),
        ([(3, "if log:", True)], [(3, "if log:", True)], None),
    ],
)
def test_a_hang_shows_the_branch_at_which_the_ranks_parted(zero, other, note):
    (hang,) = judge(job(behind("all_reduce", *zero), behind("barrier", *other))).findings
    assert note in hang.notes[-1] if note else len(hang.notes) == 2


@pytest.mark.parametrize("share, messages", [(8, ["about 16 of the 32 samples reach no rank"]), (400, [])])
def test_missing_samples_are_counted_only_for_a_sampler_that_divides_the_dataset(share, messages):
    ranks = (epochs(order, shards=4, shard=rank, share=share) for rank, order in enumerate([LOW[:8], HIGH[:8]]))
    assert [finding.message for finding in judge(job(*ranks)).findings] == messages
