"""What the threads of one process share while a script is recorded."""

from collections.abc import Callable
from typing import Any

from dpaudit.core import frames
from dpaudit.core.session import Session
from dpaudit.core.torch_private.operators import Op
from dpaudit.distributed.phrases import line
from dpaudit.fit.cuda.workspaces import Workspaces
from dpaudit.fit.evidence import Settings
from dpaudit.fit.inside.collectives import Collectives
from dpaudit.fit.inside.ledger import Ledger


class Process:
    """The ledger and its helpers, and the way to the report for what made-up values leave open."""

    def __init__(self, settings: Settings, session: Session) -> None:
        self.settings, self.session = settings, session
        self.ledger = Ledger()
        self.workspaces = Workspaces(self.ledger, settings.card, session)
        self.collectives = Collectives(self.ledger, settings.running_ranks)
        self.composites: dict[Op, Callable[..., Any]] = {}  # the parts that CUDA gives them
        self.host_bytes = 0  # of large tensors that factories have really filled
        self._noted: set[tuple[str, frames.Site]] = set()

    def _is_new(self, subject: str) -> bool:
        """Return whether this is the first remark on the subject at the user's current line."""
        key = subject, frames.current_site()
        is_new = key not in self._noted
        self._noted.add(key)
        return is_new

    def note_read(self) -> None:
        """List a line at which a made-up integer or bool is read, since the script may branch on it."""
        if (
            self._is_new("read")
            and self.ledger.now.phase in ("forward", "evaluation")
            and self.ledger.this_thread.module
        ):
            reason = "it reads a value that was made up; the forecast follows the path that this value took"
            self.session.skip(f"other paths through {line(frames.here())}", reason)

    def note_bound(self, length: int) -> None:
        """List a line at which the length of an axis depends on made-up values, and is at most ``length``."""
        if length > 1:
            self.ledger.bounded_lengths.add(length)
        if self._is_new("bound"):
            reason = "it depends on values that were made up, so the largest possible one was taken"
            self.session.skip(f"a shape at {line(frames.here())}", reason)

    def cannot_forecast(self, what: str) -> None:
        """Make the verdict inconclusive, because memory that the script uses here is not counted."""
        if self._is_new(what):
            self.session.skip(
                f"the memory of {what}", f"fit cannot forecast it ({line(frames.here())})", "inconclusive"
            )
