"""Compares many random correct loops: ``python -m tests.compare.random_loops EXAMPLES [--jobs N] [--seconds S]``.

All their processes are forked from one that has imported torch. Each loop that does not pass is printed with the
command that repeats it.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial

from tests import warm
from tests.compare.conftest import SCRIPTS, assert_equal, loop

# At most one of each group.
FEATURES = [
    ("per-rank-batch", "shared-accumulation", "accumulation"),
    ("hand-drawn", "short-batch"),
    ("held-in-blocks", "held-subset"),
    ("numbering-collate", "masking-collate"),
    *((name,) for name in ("augmentation", "swa", "snapshots")),
    *((name,) for name in ("dropout", "attention", "noise", "two-views", "checkpoint", "by-hand", "adam")),
    *((name,) for name in ("clipping", "scheduler", "two-models", "scaled-rate", "batch-norm")),
]


def outcome_of(number, deadline):
    """The outcome of the loop of this number, which is also its seed, and what to print of it."""
    if time.time() > deadline:
        return "not started", ""
    chance = random.Random(number)
    features = list(filter(None, (chance.choice((*group, None)) for group in FEATURES)))
    try:
        assert_equal(loop(*features, ignore="per-replica-norm", seed=number))
    except Exception as error:
        command = f"dpaudit compare --ranks 2 --ignore per-replica-norm --seed {number} {SCRIPTS / 'loop.py'}"
        details = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
        return "failed", f"{command} {' '.join(features)}\n{details}\n\n"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=int)
    parser.add_argument("--first", type=int, default=0, help="the number of the first loop")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no loop after this time")
    options, began, counts = parser.parse_args(), time.time(), Counter()
    warm._server()  # before the workers are forked, so that they share it
    numbers = range(options.first, options.first + options.examples)
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(options.jobs, os.chdir, [folder]) as pool,
    ):
        for outcome, text in pool.imap_unordered(partial(outcome_of, deadline=began + options.seconds), numbers):
            counts[outcome] += 1
            print(text, end="", flush=True)
    print(f"{dict(counts)} in {time.time() - began:.0f} s")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
