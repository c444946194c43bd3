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
SIZES = (4_000, 110_000)  # bytes; the smaller the files, the more the cost of opening them shows
READ = """
import os, time
began = time.perf_counter()
for folder, _, names in os.walk("data"):
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            file.read()
print(time.perf_counter() - began)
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


def reading_seconds(barrier: str | None, from_disk: bool) -> float:
    """Return the time of a process's first pass over the files, which are on disk or in the page cache."""
    for path in Path("data").glob("*/*") if from_disk else ():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return float(run(barrier, READ))


def reading_ratio(barrier: str, from_disk: bool) -> float:
    """Return the time of that pass behind the barrier, to that without isolation."""
    rounds = range(ROUNDS if barrier == "namespaces" else 1)  # a pass through the private view takes seconds
    return statistics.median(reading_seconds(barrier, from_disk) / reading_seconds(None, from_disk) for _ in rounds)


def write_data_set(size: int) -> None:
    contents = os.urandom(size)
    for number in range(FOLDERS):
        Path("data", str(number)).mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        Path("data", str(number % FOLDERS), f"{number}.jpg").write_bytes(contents)
    os.sync()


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
                cells += [f"{reading_ratio(barrier, from_disk):.2f}" for from_disk in (True, False)]
    headers = [
        "Barrier",
        "Added to a command",
        "Of CPU time",
        *(f"{size // 1000} kB files {where}" for size in SIZES for where in ("from disk", "in the page cache")),
    ]
    for cells in (headers, ["---"] * len(headers), *([barrier, *cells] for barrier, cells in rows.items())):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
