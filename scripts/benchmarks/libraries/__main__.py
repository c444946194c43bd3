"""Runs the sweep over the libraries' models, and prints its table. It needs all five libraries installed."""

import argparse
import json
import logging
import time
import traceback
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.benchmarks.libraries import examples, hugging_face, oracle

_LIBRARIES = {
    "torchvision": examples.torchvision_models,
    "timm": examples.timm_models,
    "transformers": hugging_face.transformers_models,
    "diffusers": hugging_face.diffusers_models,
    "torch_geometric": examples.graph_models,
}
_FAULTS = ("error", "false", "missed", "wrong_fixes")


def _needs_a_look(result: dict[str, Any]) -> bool:
    return any(result.get(key) for key in (*_FAULTS, "unjudged", "unknown")) or result["verdict"] == "inconclusive"


def _print_table(results: dict[str, dict[str, Any]]) -> None:
    columns = (
        "Library|Models|Audits|Passed|Inconclusive|Findings|False|Not judged|Missed|Fixes|Wrong|Axes|Guessed|Unknown"
    )
    print("| " + columns.replace("|", " | ") + " |\n|" + " --- |" * 14)
    for library in (*_LIBRARIES, "all"):
        rows = {
            name: result
            for name, result in results.items()
            if library in ("all", name.split("/")[0]) and "error" not in result
        }
        totals = {
            key: sum(len(row[key]) if isinstance(row[key], list) else row[key] for row in rows.values())
            for key in ("findings", "false", "unjudged", "missed", "fixes", "wrong_fixes", "axes", "guessed", "unknown")
        }
        verdicts = [row["verdict"] for row in rows.values()]
        cells = [library, len({name.split(":")[0] for name in rows}), len(rows), verdicts.count("passed")]
        cells += [verdicts.count("inconclusive"), *totals.values()]
        print("| " + " | ".join(map(str, cells)) + " |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns such as 'timm/*' or '*/t5:*'; by default all models")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep results here, and skip its flawless ones")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = json.loads(options.resume.read_text()) if options.resume and options.resume.exists() else {}
    patterns = options.names or ["*"]
    for library, builders in _LIBRARIES.items():
        if not any(fnmatch(library, pattern.split("/")[0]) for pattern in patterns):
            continue
        for name, build in builders():
            is_done = not options.names and name in results and not _needs_a_look(results[name])
            if is_done or not any(fnmatch(name, pattern) for pattern in patterns):
                continue
            torch.manual_seed(0)
            np.random.seed(0)
            start = time.perf_counter()
            try:
                results[name], report = oracle.judge(build())
            except Exception as error:
                results[name], report = {"error": f"{type(error).__name__}: {error}"[:300]}, traceback.format_exc()
            print(f"{name} {time.perf_counter() - start:.1f} s", {k: v for k, v in results[name].items() if v})
            if options.names or _needs_a_look(results[name]):
                print(report, flush=True)
            if options.resume:
                options.resume.write_text(json.dumps(results))
    _print_table(results)
    return any(result.get(key) for result in results.values() for key in _FAULTS)


if __name__ == "__main__":
    raise SystemExit(main())
