"""The findings that a user has accepted, by an option or by a comment on their line. Does not import torch."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from dpaudit.report.catalog import rule_named
from dpaudit.report.records import Finding, Results

AnyResults = TypeVar("AnyResults", bound=Results)

# Any other comment that is addressed to dpaudit matches too, and names no rule.
_COMMENT = re.compile(r"#\s*dpaudit(?::\s*ignore\s*\[([^\]]*)\]|\s*:|\W*ignore)", re.IGNORECASE)
_MAX_IGNORED = 1000


class Ignore:
    """The parsed ``ignore`` option: rule names, each optionally narrowed to a path or module.

    ``finding in ignore`` tests it against entries such as ``scalar-gather:*loss*``.
    """

    def __init__(self, entries: str | Iterable[str] | None = ()) -> None:
        if entries is None or isinstance(entries, str):
            entries = [entries] if entries else []
        if not isinstance(entries, Iterable):
            raise TypeError(f"ignore takes rule names, not {type(entries).__name__}")
        self._entries = []
        for entry in entries:
            if not isinstance(entry, str):
                raise TypeError(f"ignore takes rule names, not {type(entry).__name__}")
            names, _, pattern = entry.partition(":")
            # Brackets are part of paths such as args[0], so they are no character class here.
            pattern = pattern.strip().replace("[", "[[]").replace('"', "'")
            self._entries += [(rule_named(name.strip()).name, pattern) for name in names.split(",")]

    def __contains__(self, finding: Any) -> bool:
        places = [place for place in (finding.path, finding.module) if place]
        return any(
            rule == finding.rule and (not pattern or any(fnmatchcase(place, pattern) for place in places))
            for rule, pattern in self._entries
        )


class Ignored:
    """The findings that an option or a comment has accepted.

    ``finding in ignored`` also keeps an accepted finding for the report, once for each line or path.
    """

    def __init__(self, ignore: Ignore) -> None:
        self.ignore = ignore
        self._findings: dict[Hashable, Finding] = {}

    def __contains__(self, finding: object) -> bool:
        if not isinstance(finding, Finding) or not (
            finding in self.ignore or finding.rule in _rules_in_comment(finding)
        ):
            return False
        self.add([finding])
        return True

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if len(self._findings) < _MAX_IGNORED:
                self._findings.setdefault(_key(finding), finding)

    def discard(self, finding: Finding) -> None:
        self._findings.pop(_key(finding), None)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._findings.values())


def with_ignored(results: AnyResults, ignore: Ignore) -> AnyResults:
    """Return the results with the findings that ``ignore`` or a comment accepts moved to ``ignored``."""
    ignored = Ignored(ignore)
    ignored.add(results.ignored)
    kept = tuple(finding for finding in results.findings if finding not in ignored)
    return replace(results, findings=kept, ignored=ignored.findings)


def with_faulty_comment_noted(finding: Finding) -> Finding:
    """Return the finding, with a note if its line has a dpaudit comment that is malformed or names no known rule."""
    try:
        for name in _rules_in_comment(finding):
            rule_named(name)
    except ValueError as error:
        problem = error if name else f"write # dpaudit: ignore[{finding.rule}]"
        if (note := f"the comment on this line has no effect: {problem}") not in finding.notes:
            return replace(finding, notes=(*finding.notes, note))
    return finding


def _rules_in_comment(finding: Finding) -> list[str]:
    """Return the names in a ``# dpaudit: ignore[...]`` comment on the finding's line."""
    comment = _COMMENT.search(finding.location.source) if finding.location else None
    return [name.strip() for name in (comment[1] or "").rstrip(", ").split(",")] if comment else []


def _key(finding: Finding) -> Hashable:
    return finding.rule, finding.severity, finding.location or finding.path
