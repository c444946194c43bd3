"""The cost of --quick on 300 epochs, by the size of the data set. CPU time is that of all the job's processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "tests/cli/scripts/long_training.py"
COMMANDS = ("run --gpus 2", "run --ranks 2 --gpus 2", "compare --ranks 2 --gpus 2")
SIZES = (3_003, 30_000_003)


def measure(command: str, samples: int) -> tuple[float, float]:
    words = [sys.executable, "-m", "dpaudit", *command.split(), "--quick", str(SCRIPT), f"--samples={samples}"]
    before, began = sum(os.times()[2:4]), time.perf_counter()
    subprocess.run(words, capture_output=True, check=True)
    return time.perf_counter() - began, sum(os.times()[2:4]) - before


def main() -> None:
    print("| Command | Samples | Seconds | CPU seconds | CPU, to the small set's |\n| --- | --- | --- | --- | --- |")
    for command in sys.argv[1:] or COMMANDS:
        costs = [measure(command, samples) for samples in SIZES]
        for samples, (wall, cpu) in zip(SIZES, costs, strict=True):
            print(f"| `{command}` | {samples:,} | {wall:.0f} | {cpu:.0f} | {cpu / costs[0][1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
