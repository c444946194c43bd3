"""A table of ordinary file operations, and the program that carries them out.

    python operations.py FOLDER

Each operation runs in its own sub-folder of FOLDER, which ``prepare`` has filled. What it returns or raises, and the
files as Python then sees them, are printed as JSON. Without isolation, that output is the oracle.
"""

# ruff: noqa: E501, SIM115
import atexit
import glob
import gzip
import importlib
import json
import logging
import mmap
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

FILES = ("old.txt", "log.txt", "runs/1.pt", "runs/2.pt", "runs/deep/3.pt", "disk/best.pt")
LINKS = {"linked": "disk", "latest.pt": "runs/2.pt"}


def prepare(folder):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"1 2 {len(name)}\n")
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    (folder / "empty").mkdir()


def sh(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def py(source, *flags):
    return subprocess.run([sys.executable, *flags, "-c", source], check=True, capture_output=True, text=True).stdout


def using(resource, action):
    with resource as opened:
        action(opened)


def forked(action):
    if not (pid := os.fork()):
        action()
        os._exit(0)
    os.waitpid(pid, 0)


def through_temporary_file():
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("new")
    os.replace(file.name, "old.txt")


def import_written_module():
    Path("made_by_the_script.py").write_text("answer = 42")
    sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    return importlib.import_module("made_by_the_script").answer


def database():
    with sqlite3.connect("runs/metrics.db") as connection:
        connection.execute("create table losses (value)").execute("insert into losses values (3)")
    rows = sqlite3.connect("runs/metrics.db").execute("select * from losses").fetchall()
    os.remove("runs/metrics.db")
    return rows


def tokenizer():
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")).save("old.txt")
    return Tokenizer.from_file("old.txt").encode("b").ids


def tensors():
    from safetensors.numpy import load_file, save_file

    save_file({"weight": np.ones(2)}, "runs/1.pt")
    return load_file("runs/1.pt")["weight"].tolist()


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2]}), "old.txt")
    return pyarrow.parquet.read_table("old.txt").to_pydict()


def arrow_memory_map():
    import pyarrow

    using(pyarrow.memory_map("old.txt", "r+"), lambda file: file.write(b"new"))


# These work behind every barrier.
IN_PYTHON = {
    "create": lambda: Path("new.txt").write_text("new"),
    "overwrite": lambda: Path("old.txt").write_text("new"),
    "append": lambda: using(open("log.txt", "a"), lambda file: file.write("more")),
    "update in place": lambda: using(open("old.txt", "r+b"), lambda file: file.write(b"9")),
    "create what exists": lambda: open("old.txt", "x"),
    "create in no folder": lambda: open("absent/new.txt", "w"),
    "name of an open file": lambda: open("new.txt", "w").name,
    "bytes as path": lambda: (open(b"new.txt", "w").close(), sorted(map(os.fsdecode, os.listdir(b".")))),
    "os.open": lambda: os.write(os.open("old.txt", os.O_WRONLY), b"7"),
    "dir_fd": lambda: os.unlink("1.pt", dir_fd=os.open("runs", os.O_RDONLY)),
    "truncate": lambda: os.truncate("old.txt", 1),
    "chmod": lambda: (os.chmod("old.txt", 0o600), os.stat("old.txt").st_mode)[1],
    "utime": lambda: (os.utime("old.txt", (1, 2)), os.stat("old.txt").st_mtime)[1],
    "touch": lambda: Path("old.txt").touch(),
    "remove": lambda: os.remove("old.txt"),
    "remove what is absent": lambda: os.remove("absent.txt"),
    "remove, then create": lambda: (os.remove("old.txt"), using(open("old.txt", "a"), lambda file: file.write("x"))),
    "rmdir": lambda: os.rmdir("empty"),
    "rmdir of a full folder": lambda: os.rmdir("runs"),
    "rmtree": lambda: shutil.rmtree("runs"),
    "rmtree, then mkdir": lambda: (shutil.rmtree("runs"), os.mkdir("runs")),
    "makedirs": lambda: os.makedirs("runs/a/b"),
    "mkdir of what exists": lambda: os.mkdir("runs"),
    "rename": lambda: os.rename("old.txt", "runs/new.txt"),
    "replace": lambda: os.replace("old.txt", "runs/1.pt"),
    "rename a folder": lambda: os.rename("runs", "runs.old"),
    "rename a folder onto a full one": lambda: os.rename("runs", "disk"),
    "rename a link": lambda: os.rename("latest.pt", "previous.pt"),
    "replace from the temporary folder": through_temporary_file,
    "move": lambda: shutil.move("runs", "disk"),
    "copy2": lambda: shutil.copy2("old.txt", "runs/1.pt"),
    "copytree": lambda: shutil.copytree("runs", "disk", dirs_exist_ok=True),
    "glob": lambda: (Path("runs/4.pt").touch(), os.remove("runs/1.pt"), sorted(glob.glob("**/*.pt", recursive=True))),
    "Path.glob": lambda: (Path("runs/4.pt").touch(), sorted(map(str, Path("runs").rglob("*.pt")))),
    "scandir": lambda: (Path("runs/4.pt").touch(), sorted(entry.path for entry in os.scandir("runs"))),
    "chdir": lambda: (os.mkdir("new"), os.chdir("new"), Path("../old.txt").write_text("x"), Path("a").touch()),
    "write through a link": lambda: Path("latest.pt").write_text("new"),
    "write through a linked folder": lambda: (Path("linked/a").write_text("x"), Path("linked/a").resolve().read_text()),
    "remove through a linked folder": lambda: os.remove("linked/best.pt"),
    "remove a link": lambda: os.remove("linked"),
    "new link": lambda: (os.symlink("old.txt", "link"), Path("link").write_text("new"), os.readlink("link")),
    "move a link on": lambda: (os.symlink("runs/1.pt", "draft"), os.replace("draft", "latest.pt")),
    "hard link": lambda: (os.link("old.txt", "twin"), Path("twin").write_text("new")),
    "mmap": lambda: using(mmap.mmap(os.open("old.txt", os.O_RDWR), 0), lambda memory: memory.write(b"8")),
    "pickle": lambda: using(open("runs/1.pt", "wb"), lambda file: pickle.dump([1], file)),
    "gzip": lambda: (using(gzip.open("a.gz", "wb"), lambda file: file.write(b"a")), gzip.open("a.gz").read().decode(), os.remove("a.gz")),
    "tarfile": lambda: (using(tarfile.open("a.tar", "w"), lambda tar: tar.add("runs")), shutil.unpack_archive("a.tar", "disk"), os.remove("a.tar")),
    "zipfile": lambda: (using(zipfile.ZipFile("a.zip", "w"), lambda file: file.write("old.txt")), zipfile.ZipFile("a.zip").extractall("runs"), os.remove("a.zip")),
    "logging": lambda: logging.FileHandler("log.txt").emit(logging.makeLogRecord({"msg": "loss"})),
    "sqlite3": database,
    "import": import_written_module,
    "np.save": lambda: (np.save("a.npy", np.ones(2)), np.load("a.npy").tolist()),
    "np.savetxt": lambda: (np.savetxt("old.txt", np.ones(2)), np.loadtxt("old.txt").tolist()),
    "np.memmap": lambda: np.memmap("old.txt", mode="r+").fill(65),
    "ndarray.tofile": lambda: (np.ones(2, np.uint8).tofile("old.txt"), np.fromfile("old.txt", np.uint8).tolist()),
    "tokenizers": tokenizer,
    "safetensors": tensors,
    "Arrow's memory map": arrow_memory_map,
    "Parquet": parquet,
    "getcwd in a new folder": lambda: (start := Path.cwd(), os.mkdir("new"), os.chdir("new"), Path.cwd().relative_to(start))[-1],
    "disk_usage of a new folder": lambda: (os.mkdir("new"), shutil.disk_usage("new").total > 0),
    "program starts in a new folder": lambda: (os.mkdir("new"), subprocess.call(["true"], cwd="new")),
    "fork": lambda: forked(lambda: shutil.rmtree("runs")),
    "child Python": lambda: py("import shutil; shutil.rmtree('runs'); open('old.txt', 'w').write('new')"),
    "child's exit handler": lambda: py("import atexit, os; atexit.register(os.remove, 'old.txt')"),
    "exit handler": lambda: atexit.register(shutil.rmtree, os.path.abspath("runs")) and None,
    "program that only reads": lambda: sh("cat old.txt | wc -c > /dev/null; ls runs"),
    "program in the temporary folder": lambda: sh('cd "$(mktemp -d)"; echo 1 > a; chmod 600 a; touch a; cat a; rm -r "$PWD"'),
}  # fmt: skip
# These work under overlays. Under a private view they may fail, and are then reported.
IN_OTHER_PROGRAMS = {
    "redirection": lambda: sh("echo new > old.txt; echo more >> log.txt"),
    "rm -rf": lambda: sh("rm -rf runs"),
    "xargs rm": lambda: sh("ls runs/*.pt | tail -n +2 | xargs rm"),
    "find -delete": lambda: sh("find runs -name '*.pt' -delete"),
    "mkdir -p": lambda: sh("mkdir -m 755 -p a/b"),
    "cp": lambda: sh("cp old.txt runs"),
    "mv of a folder": lambda: sh("mv runs runs.old"),
    "ln": lambda: sh("ln -sfn runs linked; ln old.txt twin; echo new > twin"),
    "sed -i": lambda: sh("sed -i.bak s/1/9/ old.txt"),
    "tee": lambda: sh("echo new | tee latest.pt"),
    "the chmod program": lambda: (sh("chmod -R go-r runs"), os.stat("runs/1.pt").st_mode),
    "the touch program": lambda: (sh("touch -t 200001010000 runs"), os.stat("runs").st_mtime),
    "dd": lambda: sh("dd if=log.txt of=old.txt bs=1 count=1"),
    "tar": lambda: sh("tar cf a.tar runs && tar xf a.tar -C disk && rm a.tar"),
    "git": lambda: sh("git init -q && git add runs && git ls-files && rm -rf .git"),
    "program reads a new file": lambda: (Path("new.txt").write_text("new"), sh("cat new.txt")),
    "program reads a changed file": lambda: (Path("old.txt").write_text("new"), subprocess.check_output(["cat", "old.txt"], text=True)),
    "Python without site": lambda: py("import os; os.truncate('old.txt', 0); os.utime('log.txt')", "-I", "-S"),
    "fchmod": lambda: (os.fchmod(os.open("old.txt", os.O_RDONLY), 0o600), os.stat("old.txt").st_mode),
}  # fmt: skip
OPERATIONS = IN_PYTHON | IN_OTHER_PROGRAMS


def files_seen(folder):
    seen = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files if "__pycache__" not in parent + name):
            contents = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes().hex()
            seen[str(path.relative_to(folder))] = contents
    return seen


def main(root):
    results = {}
    for number, (name, operation) in enumerate(OPERATIONS.items()):
        os.chdir(folder := Path(root, str(number)))
        try:
            result = operation()
        except Exception as error:
            result = f"raised {type(error).__name__}"
        results[name] = {"result": result, "files": files_seen(folder)}
    print(json.dumps(results, default=str))


if __name__ == "__main__":
    main(sys.argv[1])
