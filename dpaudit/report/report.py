"""The report, and the warning and the exception that carry findings."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from dpaudit.report import html, json_format, terminal
from dpaudit.report.records import Results


class Report(Results):
    """The outcome of an audit. Print it, or read ``verdict``, ``findings``, ``calls`` and ``not_checked``."""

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

    __repr__ = __str__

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
