"""Asks a real GPU about every sampled function."""

import argparse
import json
import multiprocessing
import pickle
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from dpaudit.core.torch_private.operators import FUNCTION_OWNERS
from scripts.cuda_table import trials
from scripts.cuda_table.samples import Call

SECONDS_PER_QUESTION = 20


def answer_from(start: int, questions: list[Any], log: Path) -> None:
    with log.open("a", buffering=1) as lines:
        for name, question, ask in questions[start:]:
            signal.alarm(SECONDS_PER_QUESTION)
            try:
                print(json.dumps([name, question, ask()]), file=lines)
            except Exception as error:
                sys.exit(f"{name}, {question}: {str(error).splitlines()[0]}")


def answer_all(questions: list[Any], log: Path, deadline: float) -> None:
    """A kernel that fails on the device ends its process. The question is left open, and a new process goes on."""
    while (done := len(log.read_text().splitlines())) < len(questions) and time.time() < deadline:
        process = multiprocessing.get_context("fork").Process(target=answer_from, args=(done, questions, log))
        process.start()
        process.join(max(deadline - time.time(), 0))
        process.kill()
        process.join()
        if (done := len(log.read_text().splitlines())) < len(questions):
            with log.open("a") as lines:
                print(json.dumps([*questions[done][:2], None]), file=lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=600)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    deadline = time.time() + given.seconds
    with tempfile.TemporaryDirectory() as folder:
        shares: list[list[Any]] = [[] for _ in range(given.processes)]
        for name, calls in pickle.loads(given.samples.read_bytes()).items():
            owner, attribute = name.split(".")
            # A function's variants go to one process, which compiles their kernels once.
            share = shares[hash(attribute.strip("_").removeprefix("special_")) % len(shares)]
            if func := getattr(FUNCTION_OWNERS[owner], attribute, None):
                share += [(name, *asked) for asked in trials.questions(func, [Call(*call) for call in calls])]
        logs = [Path(folder, str(number)) for number in range(len(shares))]
        workers = []
        for share, log in zip(shares, logs, strict=True):
            log.touch()
            workers.append(multiprocessing.get_context("fork").Process(target=answer_all, args=(share, log, deadline)))
            workers[-1].start()
        for worker in workers:
            worker.join()
        rows = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    given.answers.write_text(json.dumps({"recorded on": f"{gpu}, torch {torch.__version__}", "answers": rows}))
    print(f"{len(rows)} of {sum(map(len, shares))} questions asked, {sum(row[2] is None for row in rows)} left open")


if __name__ == "__main__":
    main()
