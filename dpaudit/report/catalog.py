"""Every rule's name, severity and explanation, read from ``pages/``, which the manual is made from too."""

import difflib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, cast

from dpaudit.report.records import Finding, Severity

# Each file in pages/, with its heading in the manual.
STAGES = {
    "scatter": "DataParallel splits the inputs",
    "replica": "forward runs on a chunk",
    "gather": "DataParallel joins the outputs",
    "any": "any parallel training",
    "device": "single operations on a GPU",
    "ranks": "the ranks of a distributed job",
    "training": "updates and metrics",
    "memory": "GPU memory",
}


@dataclass(frozen=True)
class Rule:
    """A kind of fault, as its page describes it."""

    name: str
    severity: Severity  # the usual one; a finding may be milder
    stage: str
    page: str  # Markdown; the first paragraph is the summary

    @property
    def summary(self) -> str:
        return " ".join(self.page.split("\n\n")[0].split())


@cache
def all_rules() -> dict[str, Rule]:
    """Return every rule by name, in the manual's order."""
    rules = {}
    for stage in STAGES:
        text = files("dpaudit.report").joinpath(f"pages/{stage}.md").read_text(encoding="utf-8")
        parts = re.split(r"^## (\S+) \((\w+)\)$", text, flags=re.MULTILINE)
        for name, severity, page in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            rules[name] = Rule(name, cast(Severity, severity), stage, page.strip())
    return rules


def rule_named(name: str) -> Rule:
    """Return a rule. Raises ValueError, with the nearest name, if there is none."""
    rules = all_rules()
    if name in rules:
        return rules[name]
    close = difflib.get_close_matches(name.lower(), rules, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the rules are {', '.join(rules)}"
    raise ValueError(f"unknown rule {name!r}; {hint}")


def finding(rule: str, message: str, *, severity: Severity | None = None, **details: Any) -> Finding:
    """Return a finding with its rule's usual severity, unless another is given. Empty notes are left out."""
    details["notes"] = tuple(filter(None, details.get("notes", ())))
    return Finding(rule, severity or rule_named(rule).severity, message, **details)


def manual() -> str:
    """Return the text of docs/rules.md."""
    rules = all_rules().values()
    parts = [
        "# Rules",
        "<!-- Made by scripts/rules from dpaudit/report/pages. -->",
        "Every finding names its rule, as in `error[non-batch-split]`. Look it up here, or run\n"
        "`dpaudit explain RULE`. The [tutorial](tutorial.md#six-words) defines replica, chunk, scatter, gather,\n"
        "rank and shard. You can [accept a finding](api.md#accepting-a-finding), also\n"
        "[one in a library](api.md#when-the-line-is-in-a-library).",
        "Each rule has a usual severity, and a single finding may have another:",
        "- `error`: the result is wrong, or the run fails.\n"
        "- `warning`: the result depends on the number of devices, in a way that some people accept.\n"
        "- `info`: harmless, or only possible. It never makes a report fail.",
        "| Where | Rules |\n| --- | --- |\n"
        + "\n".join(
            f"| {heading} | {', '.join(f'[{rule.name}](#{rule.name})' for rule in rules if rule.stage == stage)} |"
            for stage, heading in STAGES.items()
        ),
        *(f"## {rule.name}\n\nSeverity: {rule.severity}. {rule.page}" for rule in rules),
    ]
    return "\n\n".join(parts) + "\n"
