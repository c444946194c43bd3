"""Turns the files of ``measure.py`` into tables: ``python -m scripts.memory_table.tabulate FOLDER``.

Four convolutions in five go to the table that ``dpaudit fit`` reads. The fifth is held out. The tests get that,
the recurrent layers and the kernels' temporaries.
"""

import csv
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dpaudit.fit.cuda.convolutions import COLUMNS, Convolution

ROOT = Path(__file__).parents[2]
PRODUCT, TESTS = ROOT / "dpaudit/fit/cuda", ROOT / "tests/fit/measured"
LEAST_CONVOLUTION, LEAST_TEMPORARY = 2**25, 2**19  # bytes
LAYER = "mode", "dtype", "steps", "batch", "inputs", "hidden", "layers", "directions", "dropout"


def kib(size: int) -> int:
    return -(-size // 1024)


def convolution(row: dict[str, Any]) -> tuple[int, ...]:
    """Return the table's row for a measurement. A transposed convolution is the backward of a plain one."""
    dims, side, kernel, stride = row["dims"], row["side"], row["kernel"], row["stride"]
    padding = 0 if kernel == stride else (kernel - 1) // 2
    channels, sizes = (row["inputs"], row["outputs"]), [row["forward"], row["backward_data"]]
    sides = side, (side + 2 * padding - kernel) // stride + 1
    if row["transposed"]:
        channels, sizes, sides = channels[::-1], sizes[::-1], ((side - 1) * stride - 2 * padding + kernel, side)
    return (
        *(dims, 4 if row["dtype"] == "float32" else 2, row["channels_last"], row["batch"], *channels, row["groups"]),
        *(length**dims for length in (*sides, kernel, stride)),
        *map(kib, (*sizes, row["backward_weight"])),
    )


def layer(row: dict[str, Any]) -> tuple[Any, ...]:
    """Return a layer with its reserve and workspaces, which are the last blocks that each call allocates."""
    forward, backward, evaluation = ([size for size in events if size > 0] for events in row["events"])
    return *(row[name] for name in LAYER), *map(kib, (forward[-1], forward[-2], backward[-1], evaluation[-1]))


def temporaries(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[str, str, int]]:
    """Yield the most that each operator of each sample held beyond what it left allocated."""
    most: dict[tuple[str, str], int] = {}
    for row in rows:
        totals = [0, *itertools.accumulate(row.get("events", ()))]
        key = row["sample"], row["operator"].split(".")[1].strip("_")
        most[key] = max(most.get(key, 0), max(totals) - totals[-1])
    return ((*key, kib(size)) for key, size in most.items() if size >= LEAST_TEMPORARY)


def main(folder: Path) -> None:
    def read(name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]

    def write(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with path.open("w") as file:
            file.write(f"# Made by scripts/memory_table/ on {(folder / 'recorded_on.txt').read_text()}\n")
            csv.writer(file, lineterminator="\n").writerows([header, *sorted(rows)])

    rows = list(dict.fromkeys(convolution(row) for row in read("convolutions") if row["bytes"] >= LEAST_CONVOLUTION))
    header = *Convolution._fields, *COLUMNS
    write(PRODUCT / "convolutions.csv", header, (row for index, row in enumerate(rows) if index % 5))
    write(TESTS / "convolutions.csv", header, rows[::5])
    sizes = "reserve_kib", "forward_kib", "backward_kib", "evaluation_kib"
    write(TESTS / "recurrent.csv", (*LAYER, *sizes), map(layer, read("recurrent")))
    write(TESTS / "temporaries.csv", ("sample", "operator", "kib"), temporaries(read("kernels")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
