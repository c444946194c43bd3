"""A comparison whose processes are forked from a server that has imported torch."""

import tempfile

import dpaudit
from tests import warm


def compare(script, *args, **options):
    """The report, and what the script wrote to the terminal."""
    with tempfile.TemporaryFile("a+") as log, warm.jobs(log):
        report = dpaudit.compare_script(script, args, **options)
        log.seek(0)
        return report, log.read()
