"""What a process of a job tells its isolated run: that training has begun, and the exception with which it ends."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress

from dpaudit.core.guard import NO_SPACE
from dpaudit.isolation.inside.remaining_code import cuts_off_model_code
from dpaudit.isolation.messages import fatal_refusal
from dpaudit.isolation.refusals import (
    Action,
    Failure,
    Refusal,
    read_failures,
    read_refusals,
    record_failure,
    record_refusal,
)
from dpaudit.isolation.settings import TRAINING, Settings, enclosing_runs

# huggingface_hub raises these in place of connecting, as the run has told it that it is offline.
_HUB_IS_OFFLINE = ("OfflineModeIsEnabled", "LocalEntryNotFoundError")
# A folder that can have no overlay, and a file whose owner or group the user namespace does not know.
_NO_OVERLAY = (errno.EROFS, errno.EOVERFLOW)


def note_training_began() -> None:
    """Tell the run that what is written from now on is no download."""
    for settings in enclosing_runs():
        with suppress(OSError):
            settings.mark(TRAINING)


def note_failure(error: BaseException) -> None:
    """Record where an uncaught exception was raised, so that the supervisor can tell whether a refusal caused it."""
    for settings in enclosing_runs()[-1:]:
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        record_failure(settings, Failure(stack, cuts_off_model_code(error)))
        for link in _chain(error):
            if settings.barrier != "none" and (cause := _refusal_in(link, settings)):
                record_refusal(settings, Refusal(*cause, stack))
                return


def ends_at_final_refusal() -> bool:
    """After ``note_failure``: return whether a refusal caused it, with nothing left to train or evaluate."""
    refusals = (fatal_refusal(read_refusals(run), read_failures(run)) for run in enclosing_runs()[-1:])
    return any(refusal and refusal.is_final for refusal in refusals)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, and then those that led to it."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _refusal_in(error: BaseException, settings: Settings) -> tuple[Action, str] | None:
    """Return the action and the target of a refusal that shows only as this exception."""
    if type(error).__name__ in _HUB_IS_OFFLINE and not settings.allow_network:
        return "connection", re.sub(r"^.*[/@]", "", os.environ.get("HF_ENDPOINT", "huggingface.co").rstrip("/"))
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return "full-disk", ""
    if isinstance(error, OSError) and error.errno in _NO_OVERLAY and settings.barrier == "namespaces":
        return "write", str(error.filename or "a file")
    return None
