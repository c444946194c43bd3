"""``dpaudit explain``: a rule's page, or the list of rules."""

import re
import sys
from argparse import Namespace

from rich.markdown import Markdown
from rich.table import Table
from rich.text import Text

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.report import catalog


def main(args: Namespace) -> ExitStatus:
    """Print the page of ``args.rule``, or without one the table of all rules."""
    if args.rule is None:
        table = Table("rule", "severity", "meaning", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for rule in catalog.all_rules().values():
            table.add_row(rule.name, rule.severity, Text(rule.summary))
        output.emit_styled(sys.stdout, table)
        return ExitStatus.OK
    pasted = re.search(r"\[(.+?)\]", args.rule)  # error[non-batch-split]
    try:
        rule = catalog.rule_named((pasted[1] if pasted else args.rule).strip().lower().replace("_", "-"))
    except ValueError as error:
        raise UsageError(error) from None
    output.emit_styled(sys.stdout, Text(f"{rule.name} ({rule.severity})\n", "bold"), Markdown(rule.page))
    return ExitStatus.OK
