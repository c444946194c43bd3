"""Keeps secrets out of a report, which people publish as a CI artifact.

Error messages, paths and lines of source can hold them. Text is redacted in the process that makes it, before it is
cut short, as only that process knows its environment.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from dpaudit.report.ignoring import AnyResults
from dpaudit.report.records import Finding

HIDDEN = "***"
# A value under a name that suggests a secret is hidden from this length on, and any other value of the environment
# from the second. Shorter ones, such as "1" or "disabled", would be found in ordinary words.
_SHORTEST_SECRET, _SHORTEST_VALUE = 6, 12

_PASSWORD_WORD = r"(?:secret|password|passwd|passphrase)"
_SECRET_WORD = rf"(?:{_PASSWORD_WORD}|key|token|credentials?|auth|signature|webhook)"
_PASSWORD_NAME = re.compile(_PASSWORD_WORD + r"|api.?key", re.IGNORECASE)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?![a-z])", re.IGNORECASE)
# It has a long run of letters and digits, which a name such as blocks_0_attention_weight lacks.
_RANDOM_TEXT = r"(?=[\w+/=-]{16})(?=[\w+/=-]*?(?=[A-Za-z]*\d)[A-Za-z\d]{12})[\w+/=-]+"
_CREDENTIALS = re.compile(
    "|".join(
        [
            r"(?<=://)[^/\s@]+(?=@)",  # https://user:password@host
            rf"(?<=[Bb]earer ){_RANDOM_TEXT}",
            r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,}",
            r"\bAKIA[A-Z\d]{16}\b",
            r"(?<=hooks\.slack\.com/)\S+",
            # The secret part of a webhook of Slack, Discord or Telegram. urllib3's errors give it without the host.
            r"(?<=/services/)T\w+/B\w+/\w+|(?<=/api/webhooks/)\d+/[\w-]+|(?<=/bot)\d+(?::|%3A)[\w-]+",
        ]
    )
)
_ASSIGNMENT = re.compile(rf"""({_SECRET_WORD}["']?(?:\s*[=:,]\s*|\s+)["']?){_RANDOM_TEXT}""", re.IGNORECASE)
_URL = re.compile(r"https?://[^/]+(?P<path>/.*)")


def redact(text: str, arguments: Sequence[str] = ()) -> str:
    """Return the text without the values of the environment, and without what looks like a credential.

    ``arguments`` are those of a script that this process has started. Its own are always looked at.
    """
    values = dict(_hidden_values([*sys.argv, *arguments]))
    for value, stand_in in list(values.items()):
        if (url := _URL.fullmatch(value)) and len(url["path"]) >= _SHORTEST_VALUE:
            values.setdefault(url["path"], stand_in)  # a failed request's error gives the host and the path apart
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, values[value])
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _CREDENTIALS.sub(HIDDEN, text))


_redact_line = lru_cache(maxsize=1024)(redact)


def with_source_redacted(finding: Finding) -> Finding:
    """Return a finding without the secrets in its lines of source. It is cheap enough for every report of a session."""
    if (location := finding.location) is None:
        return finding
    source, reached_from = _redact_line(location.source), _redact_line(location.reached_from)
    return replace(finding, location=replace(location, source=source, reached_from=reached_from))


def redact_results(results: AnyResults, arguments: Sequence[str] = ()) -> AnyResults:
    """Return a report whose messages, notes, reasons, lines of source and lists of files are redacted."""

    def clean(text: str) -> str:
        return redact(text, arguments)

    def clean_finding(finding: Finding) -> Finding:
        location = finding.location and replace(
            finding.location, source=clean(finding.location.source), reached_from=clean(finding.location.reached_from)
        )
        notes = tuple(map(clean, finding.notes))
        return replace(
            finding, message=clean(finding.message), notes=notes, help=clean(finding.help), location=location
        )

    isolation = results.isolation and replace(
        results.isolation,
        written=tuple(map(clean, results.isolation.written)),
        removed=tuple(map(clean, results.isolation.removed)),
        downloads=tuple(map(clean, results.isolation.downloads)),
    )
    coverage = results.coverage and replace(
        results.coverage,
        metrics=tuple(map(clean, results.coverage.metrics)),
        not_compared=tuple(map(clean, results.coverage.not_compared)),
    )
    return replace(
        results,
        isolation=isolation,
        coverage=coverage,
        findings=tuple(map(clean_finding, results.findings)),
        ignored=tuple(map(clean_finding, results.ignored)),
        not_checked=tuple(
            replace(skip, what=clean(skip.what), reason=clean(skip.reason)) for skip in results.not_checked
        ),
    )


def _hidden_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value to hide, with what stands in its place. Paths stay, as a report must name files."""
    for name, value in os.environ.items():
        may_stay = os.path.exists(value) if _SECRET_NAME.search(name) else _is_path_or_word(value)
        if _is_secret(name, value) or (len(value) >= _SHORTEST_VALUE and not may_stay):
            yield value, f"${name}"
    options = [(word.partition("=")[0], word.partition("=")[2]) for word in arguments]
    options += [
        (option, value) for option, value in pairwise(arguments) if option.startswith("-") and "=" not in option
    ]
    for option, value in options:
        if _is_secret(option, value) and not value.startswith("-"):
            yield value, HIDDEN


def _is_secret(name: str, value: str) -> bool:
    """Return whether a variable or an option holds a secret. ``--metric-key accuracy`` does not."""
    if len(value) < _SHORTEST_SECRET or os.path.exists(value):
        return False
    return bool(_PASSWORD_NAME.search(name) or (_SECRET_NAME.search(name) and not _is_path_or_word(value)))


def _is_path_or_word(value: str) -> bool:
    """Return whether a value is a path, or plain words that our own messages may use too."""
    is_path = os.path.isabs(value) and os.path.exists(os.path.dirname(value.partition(os.pathsep)[0]))
    return is_path or os.path.exists(value) or re.fullmatch(r"[a-z_-]+|(?:[A-Z][a-z]{2,})+", value) is not None
