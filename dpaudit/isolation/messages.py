"""Words a run's refusals for the report, and tells whether one of them ended the script."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dpaudit.core import frames, guard
from dpaudit.isolation.refusals import Action, Failure, Frame, Refusal
from dpaudit.isolation.settings import Settings
from dpaudit.report import wording
from dpaudit.report.records import NotChecked
from dpaudit.report.redaction import redact

_MOST_TARGETS = 3
_CUT_OFF = "before code that may train or evaluate; catch the error there, or leave that call out"


@dataclass(frozen=True)
class FatalRefusal:
    """A refusal that raised an exception which the script did not catch."""

    reason: str
    is_final: bool  # no code that may train or evaluate was still to run, as at a last upload or export


def describe(refusals: Iterable[Refusal], settings: Settings) -> list[NotChecked]:
    """Return one entry for each action and line of the script."""
    groups: dict[tuple[Action, Frame | None, str], list[str]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.action, _script_line(refusal.stack), refusal.program), []).append(refusal.target)
    entries = []
    for (action, line, program), targets in groups.items():
        if action == "full-disk":
            entries.append(guard.full_disk("the files that the script writes"))
        else:
            entries.append(NotChecked(_subject(action, targets, line, program), _advice(action, settings)))
    return entries


def fatal_refusal(refusals: Sequence[Refusal], failures: Sequence[Failure]) -> FatalRefusal | None:
    """Return the refusal at whose line a process of the run failed, if there is one."""
    for failure in failures:
        line = _script_line(failure.stack)
        for refusal in reversed(refusals):
            if line and _script_line(refusal.stack) == line:
                if refusal.action == "full-disk":
                    return FatalRefusal("it ended as the temporary disk was full", is_final=False)
                subject = _subject(refusal.action, [refusal.target], line, refusal.program)
                # The other ranks, and a parent that has spawned them, end with this process.
                if any(other.cuts_off_model_code for other in failures):
                    return FatalRefusal(f"it ended at {subject}, {_CUT_OFF}", is_final=False)
                return FatalRefusal(f"it ended at {subject}", is_final=True)
    return None


def _script_line(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost line of the user's code; failing that, a library's."""
    frame = min(stack, key=lambda frame: frames.code_owner(frame[0]), default=None)
    if frame is None or frames.code_owner(frame[0]) == frames.PLUMBING:
        return None
    return frame[0], frame[1]


def _subject(action: Action, targets: Iterable[str], line: Frame | None, program: str) -> str:
    noun = {"connection": "the connection to", "write": "the change to", "stale-read": "the read of"}[action]
    subject = f"{noun} {wording.listing(dict.fromkeys(map(_shortened, targets)), _MOST_TARGETS)}"
    if program:
        subject += f" by `{program}`"
    if line:
        subject += f" ({_shortened(line[0])}:{line[1]})"
    return redact(subject)


def _shortened(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _advice(action: Action, settings: Settings) -> str:
    if action == "connection":
        return "it was refused, as the run is isolated; for a first download, add --allow-network"
    remedy = "do it in Python, leave it out, or add --no-isolation to let the script change your files"
    if action == "stale-read":
        return f"on this system other programs see the real file, and not what the script made of it; {remedy}"
    if settings.has_private_view:
        return f"it was refused, as on this system only Python's file functions get private copies; {remedy}"
    return (
        "it was refused, as no private copy can be made there; write somewhere else, set DPAUDIT_BARRIER=landlock, "
        "or add --no-isolation to let the script change your files"
    )
