"""What each barrier adds to a command, and to reading a data set of many files."""

import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dpaudit.isolation import choice
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.isolation.settings import IsolationError
from dpaudit.processes.folder import variables_to_join

BARRIERS = ("namespaces", "landlock") if sys.platform == "linux" else ("sandbox-exec",)
FILES, FOLDERS, ROUNDS = 20_000, 100, 3
SIZES = (4_000,)  # bytes; the smaller the files, the more the cost of opening them shows
READ = """
import os, time
began = time.process_time()
for folder, _, names in os.walk("data"):
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            file.read()
print(time.process_time() - began)
"""


def run(barrier: str | None, source: str) -> str:
    """Run Python behind a barrier, or behind none, as a new command would. Return its output."""
    command, environment = [sys.executable, "-c", source], os.environ | variables_to_join(os.environ, [])
    if barrier is None:
        return subprocess.check_output(command, env=environment, text=True)
    os.environ[choice.CHOSEN_BARRIER] = barrier
    choice.why_unavailable.cache_clear()  # each command tries the barrier first
    with isolated_run(IsolationOptions()) as isolated:
        command, environment = isolated.wrap(command, environment)
        return subprocess.check_output(command, env=environment, text=True)


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def cost_of_starting(barrier: str | None) -> tuple[float, float]:
    """Return the seconds and the CPU seconds of an empty script, with the barrier's trial and the cleaning up."""
    began, cpu_before = time.perf_counter(), cpu_seconds()
    run(barrier, "")
    return time.perf_counter() - began, cpu_seconds() - cpu_before


def added_to_start(barrier: str) -> list[float]:
    pairs = [(cost_of_starting(None), cost_of_starting(barrier)) for _ in range(ROUNDS)]
    return [statistics.median(isolated[index] - plain[index] for plain, isolated in pairs) for index in (0, 1)]


def reading_ratio(barrier: str) -> float:
    """Return the CPU time of a first pass over files in the page cache, to that without isolation."""
    rounds = ROUNDS if barrier == "namespaces" else 1  # a pass through the private view takes seconds
    return statistics.median(float(run(barrier, READ)) / float(run(None, READ)) for _ in range(rounds))


def write_data_set(size: int) -> None:
    for number in range(FOLDERS):
        Path("data", str(number)).mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        Path("data", str(number % FOLDERS), f"{number}.jpg").write_bytes(bytes(size))


def main() -> None:
    # As pip does. Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile these modules anew.
    for package in ("isolation", "processes/startup"):
        compileall.compile_dir(Path(choice.__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows = {}
        for barrier in sys.argv[1:] or BARRIERS:
            try:
                rows[barrier] = [f"{seconds:.2f} s" for seconds in added_to_start(barrier)]
            except IsolationError as error:
                print(error, file=sys.stderr)
        for size in SIZES:
            write_data_set(size)
            for barrier, cells in rows.items():
                cells.append(f"{reading_ratio(barrier):.2f}")
    headers = [
        "Barrier",
        "Added to a command",
        "Of CPU time",
        *(f"Reading, {size // 1000} kB a file" for size in SIZES),
    ]
    for cells in (headers, ["---"] * len(headers), *([barrier, *cells] for barrier, cells in rows.items())):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
