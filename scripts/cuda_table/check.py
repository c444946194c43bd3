"""Asks virtual GPUs the same questions, and lists where their answers depart from the real one's."""

import argparse
import json
import pickle
import warnings
from collections import Counter
from pathlib import Path

import torch

from dpaudit.core.session import Session
from dpaudit.core.torch_private.operators import FUNCTION_OWNERS
from dpaudit.virtual.script_gpus import ScriptGpus
from scripts.cuda_table import trials
from scripts.cuda_table.samples import Call
from scripts.cuda_table.table import ran


def departure(real: str, virtual: str) -> str:
    if ran(real) != ran(virtual):
        return "runs only on CUDA" if ran(real) else "raises only on CUDA"
    return "other result" if ran(real) and real != virtual else "agree"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("answers", type=Path)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    real = {(name, question): rows for name, question, rows in json.loads(given.answers.read_text())["answers"]}
    samples, tally = pickle.loads(given.samples.read_bytes()), Counter[str]()
    with ScriptGpus(1, Session(), None):
        for name, calls in samples.items():
            owner, attribute = name.split(".")
            for question, ask in trials.questions(
                getattr(FUNCTION_OWNERS[owner], attribute), [Call(*c) for c in calls]
            ):
                if not (rows := real.get((name, question))):
                    continue
                pairs = [
                    pair
                    for both in zip(rows, ask(), strict=False)
                    for pair in zip(*(row.values() if isinstance(row, dict) else row for row in both), strict=False)
                ]
                tally.update(departure(*pair) for pair in pairs)
                for kind, (wanted, got) in {departure(*pair): pair for pair in pairs}.items():
                    if kind != "agree":
                        print(f"{kind}: {name}, {question}: CUDA {wanted!r}, virtual {got!r}")
    print(dict(tally))


if __name__ == "__main__":
    main()
