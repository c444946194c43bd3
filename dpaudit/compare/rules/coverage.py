"""Makes the record of what was covered, and says where it is too little for a pass. Does not import torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dpaudit.compare.evidence import Evidence, MetricResults
from dpaudit.compare.rules import advice
from dpaudit.report import skip_codes
from dpaudit.report.records import Coverage, NotChecked
from dpaudit.report.wording import count, listing, short_place

COMPARISON = "the comparison with one device"
_OTHER_ARGUMENTS = "give it arguments of its own with --one-device-args, such as the global batch size"
_FILE_PATH = re.compile(r"/.*\.[^\W\d]\w*$")  # as the label of a checkpoint's score, it names no metric


@dataclass(frozen=True)
class Ending:
    """How the two runs ended."""

    is_cut: bool  # the run on several devices did not reach the script's end
    failure: str  # the error of the reference, or ""
    was_recorded: bool  # a rank called a model or took a step
    gpus: int | None
    is_pipelined: bool = False
    reference_finished: bool = True
    is_solo_interrupted: bool = False  # a signal has ended the solo runs
    is_out_of_time: bool = False  # --quick's time budget has


@dataclass(frozen=True)
class Decisions:
    """What ``verdict.py`` has made of the gaps."""

    has_error: bool  # an error fails the report, and may be why little was compared
    is_all_rounding: bool  # gradients differ, but none by more than rounding might cause
    doubts: Sequence[str]  # why a gap may be the reference's fault


def record(evidence: Evidence) -> Coverage:
    """Return the report's record of what was compared."""
    unequal_steps = min(sum(steps.times for steps in evidence.unequal.values()), evidence.steps)
    not_compared = [f"{count(unequal_steps, 'step')} of unequal work"] if unequal_steps else []
    if (places := evidence.metrics.ranks_only) and not evidence.crash:
        not_compared.append(f"what only the ranks report, at {listing(map(short_place, places), 3)}")
    return Coverage(
        steps=evidence.steps,
        nonzero_steps=evidence.nonzero_steps,
        samples_per_step=evidence.samples_per_step,
        parameters=len(evidence.parameters),
        evaluations=evidence.metrics.evaluations,
        metrics=tuple("" if _FILE_PATH.search(label) else label for label in evidence.metrics.compared.values()),
        checkpoints_saved=evidence.checkpoints_saved,
        checkpoints_loaded=evidence.checkpoints_loaded,
        not_compared=(*not_compared, *evidence.metrics.not_compared),
    )


def is_settled(skip: NotChecked, evidence: Evidence) -> bool:
    """Return whether the comparison has answered a question that the audit had to leave open."""
    if skip.code == skip_codes.PADDED_EVAL:
        return bool(evidence.metrics.compared)
    return bool(evidence.steps) and skip.code in (skip_codes.BIASED_MEAN, skip_codes.UNSYNCED_COPIES)


def skips(coverage: Coverage, evidence: Evidence, ending: Ending, decisions: Decisions) -> Iterator[NotChecked]:
    """Yield what was not compared, and why. An inconclusive entry keeps the verdict from being "passed"."""
    other_arguments = advice.FOR_PIPELINE if ending.is_pipelined else _OTHER_ARGUMENTS
    reference_skips = [*evidence.metrics.skips, *evidence.skips]
    if evidence.is_split_by_hand:
        reference_skips.append(NotChecked(COMPARISON, advice.SPLIT_BY_HAND, "inconclusive"))
    yield from reference_skips
    if evidence.crash and (wanted := evidence.crash.lacking_devices):
        reason = f"the script asks for {wanted} devices, and was given fewer; give it as many with --gpus or --ranks"
        yield NotChecked("the cause of the crash", reason)
    if ending.is_solo_interrupted:
        yield NotChecked("the further runs on one device", "they were interrupted", "inconclusive")
    if not ending.was_recorded:
        if not (ending.is_cut and decisions.has_error):
            yield NotChecked(COMPARISON, "the script called no model and took no optimizer step", "inconclusive")
        return
    if not ending.reference_finished:
        yield NotChecked(COMPARISON, _why_unfinished(coverage, ending, other_arguments), "inconclusive")
    elif any(skip.kind == "inconclusive" for skip in evidence.skips) or evidence.is_split_by_hand:
        return
    elif not decisions.has_error and (reason := _why_too_little(coverage, evidence, ending, decisions)):
        yield NotChecked(COMPARISON, reason, "inconclusive")
    for unequal, steps in evidence.unequal.items():
        what = f"{count(min(steps.times, evidence.steps), 'step')} from step {steps.first.step} on"
        is_most = evidence.is_mostly(unequal)
        yield NotChecked(
            what, f"{unequal.value}; {advice.for_unequal(unequal)}", "inconclusive" if is_most else "limit"
        )
    if unmatched := _unmatched(coverage, evidence, ending):
        yield unmatched
    elif coverage.evaluations and not (reference_skips or ending.is_cut):
        yield from _without_metric(evidence.metrics)
    for doubt in dict.fromkeys(decisions.doubts):
        yield NotChecked("a difference from one device", f"{doubt}; {other_arguments}", "inconclusive")
    if evidence.outlasted == "one" and evidence.enlarged and not ending.is_cut and not decisions.doubts:
        yield NotChecked("what follows the last step", "with one rank's batch size, one device plans more steps")


def _without_metric(metrics: MetricResults) -> Iterator[NotChecked]:
    """Yield the entry for evaluations of which no number is known to be a result."""
    if metrics.compared or metrics.gaps or metrics.unsettled:
        return
    if metrics.candidates:
        reason = "all that may be equal one device's, so --quick spared the runs that would tell"
        yield NotChecked("which numbers are the evaluation's results", reason)
    else:
        yield NotChecked("the evaluation's results", "none was seen to be printed, logged or saved")


def _unmatched(coverage: Coverage, evidence: Evidence, ending: Ending) -> NotChecked | None:
    """Return the entry for an evaluation's result that only one of the runs reports."""
    metrics, fix = evidence.metrics, "report it at the same line, however many devices there are"
    if metrics.gaps or evidence.crash or not ending.reference_finished:
        return None
    for key, step in metrics.unmatched.items():
        if step <= coverage.steps or not ending.is_cut:  # or else the ranks were ended before they got there
            return NotChecked(
                f"the result at {short_place(key.place)}", f"only one device reports it; {fix}", "inconclusive"
            )
    if metrics.ranks_only and not coverage.metrics and (coverage.evaluations or evidence.outlasted):
        reason = f"it follows an evaluation, and one device does not report it; {fix}"
        return NotChecked(f"the number at {short_place(metrics.ranks_only[0])}", reason, "inconclusive")
    return None


def _why_unfinished(coverage: Coverage, ending: Ending, other_arguments: str) -> str:
    """Return why the reference did not get as far as the ranks."""
    steps = count(coverage.steps, "step")
    if ending.failure:
        return f"on one device the script failed after {steps}: {ending.failure}; {other_arguments}"
    if ending.is_cut:
        return f"it was stopped after {steps}, before one device had caught up; give it more time, or add --quick"
    return f"on one device the script called no model; {other_arguments}"


def _why_too_little(coverage: Coverage, evidence: Evidence, ending: Ending, decisions: Decisions) -> str:
    """Return why what was covered does not earn a pass, or "" if it does."""
    if evidence.ranks * evidence.replicas == 1 and (coverage.steps or not ending.is_cut):
        return "the script used one device in both runs; give it several with --gpus or --ranks"
    if not coverage.steps:
        if ending.is_cut and (evidence.has_optimizer or not coverage.metrics):
            return "the script was ended before its first optimizer step; let it run further"
        if evidence.has_optimizer:
            return (
                "the script made an optimizer, but took no step; if it resumes a finished run, give it an empty "
                "output folder or more epochs"
            )
        if not coverage.metrics:
            return "the script took no optimizer step and reported no result of an evaluation; let it do either"
    elif not (coverage.nonzero_steps or evidence.unequal):
        return (
            f"the gradient was zero in each of {count(coverage.steps, 'step')}, which proves nothing; "
            "give the script data and masks that give a nonzero loss"
        )
    elif decisions.is_all_rounding and not evidence.equal_steps:
        return "no step is equal, and too few differ to tell a fault from rounding; let the script take more steps"
    return ""
