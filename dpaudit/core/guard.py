"""Keeps dpaudit's own errors from ending the user's run, and from passing for a check. Does not import torch."""

import errno
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dpaudit.core.torch_private import lookup
from dpaudit.report import skip_codes, wording
from dpaudit.report.records import NotChecked

__tracebackhide__ = True
logger = logging.getLogger("dpaudit")

ERROR_LOG = "DPAUDIT_ERROR_LOG"  # the variable that names a file for their tracebacks, from every process of a job
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BadArgument(ValueError):
    """A mistake of the user's that shows only once a call is audited, such as an axis that an input lacks."""


def failure(what: str, error: Exception) -> NotChecked:
    """Log an error of ours, and return the report's entry for it. Call it directly where ``guarded`` is too slow."""
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return full_disk(what)
    if isinstance(error, BadArgument):
        return NotChecked(what, str(error), "inconclusive")
    logger.debug("could not check %s", what, exc_info=error)
    if path := os.environ.get(ERROR_LOG):
        with open(path, "a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)
    if missing_name := lookup.as_missing_name(error):
        return NotChecked(what, str(missing_name), "inconclusive")
    advice = f"please report it, with the traceback that {ERROR_LOG}=FILE saves"
    return NotChecked(what, f"dpaudit itself failed with {wording.error(error)}; {advice}", "inconclusive")


def full_disk(what: str) -> NotChecked:
    """Return the report's entry for a lack of space in the temporary folder, the only place where dpaudit writes."""
    reason = "there is no space left in the temporary folder; set TMPDIR to a larger disk"
    return NotChecked(what, reason, "inconclusive", skip_codes.FULL_DISK)


@contextmanager
def guarded(what: str, note: Callable[[NotChecked], object]) -> Iterator[None]:
    """Catch any error in this block, and give ``note`` an entry which says that ``what`` was not checked."""
    try:
        yield
    except Exception as error:
        note(failure(what, error))
