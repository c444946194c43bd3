"""The report, and the warning and the exception that carry findings."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from dpaudit.report import html, json_format, terminal
from dpaudit.report.records import Results
from dpaudit.report.words import printable

_MAX_CAUSE_IN_REPR = 180  # pytest cuts the middle out of a repr of over 240 characters


class Report(Results):
    """The outcome of an audit. Print it, or read ``verdict``, ``findings``, ``calls`` and ``not_checked``.

    It is true only if the audit passed.
    """

    def to_json(self) -> str:
        """Return the whole report as JSON, which every later release can open."""
        return json_format.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Open a report saved by ``to_json``. Raises ValueError if it is damaged or from a newer release."""
        return cls(**vars(json_format.loads(text)))

    def to_html(self) -> str:
        """Return one self-contained page that draws the split and lists the findings."""
        return html.page(self)

    def __str__(self) -> str:
        return terminal.plain_text(self)

    def __repr__(self) -> str:
        """Return the verdict and its first cause in one line, short enough for pytest to show all of it."""
        causes = [
            *(finding.headline for finding in self.findings if finding.severity != "info"),
            *(f"not checked: {skip}" for skip in self.undecided),
        ]
        if not causes:
            return f"<dpaudit.Report {self.verdict}>"
        more = f"; print it for {len(causes) - 1} more" if causes[1:] else ""
        first = textwrap.shorten(printable(causes[0]), _MAX_CAUSE_IN_REPR, placeholder=" ...")
        return f"<dpaudit.Report {self.verdict}: {first}{more}>"

    def __bool__(self) -> bool:
        """Return ``ok``, so that ``assert dpaudit.audit(model, x)`` fails when the audit does not pass."""
        return self.ok

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # for IPython's terminal

    def __rich_console__(self, console: Any, options: Any) -> Iterator[RenderableType]:
        yield from terminal.renderables(self)

    def _repr_html_(self) -> str:
        return html.fragment(self)


class AuditWarning(UserWarning):
    """A finding made while a wrapped or watched model runs, or word that its audit is inconclusive."""


class AuditError(AssertionError):
    """Findings at or above the level that was asked to fail, or an inconclusive audit. See its ``report``."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
