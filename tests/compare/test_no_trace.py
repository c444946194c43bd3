"""The user's files, trackers and temporary folder are left as they were."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from os import remove
from pathlib import Path

import pytest
import torch

import dpaudit
from dpaudit import Report
from dpaudit.core.session import Session
from dpaudit.processes.isolation import private_view, shell
from tests.compare import warm
from tests.compare.conftest import SCRIPTS, assert_equal


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def edit(root):
    """Returns what a script would see."""
    (root / "a.txt").write_text("new")
    with open(root / "log.txt", "a") as log:
        log.write(" more")
    os.makedirs(root / "run/deep")
    torch.save(torch.ones(2), root / "run/deep/last.pt")
    torch.save(torch.ones(3), root / "old/model.pt")
    os.replace(root / "old/model.pt", root / "best.pt")
    shutil.copy(root / "best.pt", root / "run")
    shutil.move(root / "old", root / "older")
    shutil.rmtree(root / "tree")
    (root / "tree").mkdir()
    (root / "gone.txt").unlink()
    os.symlink("log.txt", root / "link")
    with open(root / "link", "a") as log:
        log.write(" and more")
    os.system(f"mkdir -p {root}/made && cp {root}/*.txt {root}/made; mv {root}/made/a.txt {root}/older/notes.txt")
    subprocess.run(["rm", "-rf", root / "spare"], check=True)
    subprocess.run("rm -f *.log 2>/dev/null || true", shell=True, cwd=root / "logs", check=True)
    subprocess.run(["bash", "-ec", "rm inner.txt"], cwd=root, check=True)
    subprocess.run(["rm listed.txt"], shell=True, cwd=root, check=True)
    (root / "new").mkdir()
    subprocess.run(["true"], cwd=root / "new", check=True)
    os.symlink("first", root / "latest")
    (root / "latest/changed.txt").write_text("new")
    (root / "latest/dropped.txt").unlink()
    (root / "first/added.txt").touch()
    assert sorted(os.listdir(root / "latest")) == ["added.txt", "changed.txt"]
    (root / "latest").unlink()
    torch.serialization.save(1, root / "saved.pt")
    with torch.profiler.profile() as profile:
        pass
    profile.export_chrome_trace(str(root / "trace.json"))
    (root / "trace.json").unlink()
    remove(root / "imported.txt")
    with tarfile.open(root / "archive.pt", "w") as archive:
        archive.add(root / "a.txt", "unpacked.txt")
    with tarfile.open(root / "archive.pt") as archive:
        (root / "unpacked.txt").write_bytes(archive.extractfile("unpacked.txt").read())
    failures = []
    for fails in (
        (root / "no/x").touch,
        (root / "run").mkdir,
        (root / "run").rmdir,
        (root / "gone.txt").unlink,
    ):
        with pytest.raises(OSError) as error:
            fails()
        failures.append(type(error.value))
    seen = {name: value for name, value in contents(root).items() if not name.endswith(".pt")}
    return (
        seen,
        failures,
        sorted(os.listdir(root / "run")),
        torch.load(root / "run/best.pt", weights_only=True).tolist(),
    )


def test_a_private_view_behaves_as_the_file_system_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", ".")
    names = "a.txt log.txt gone.txt imported.txt logs/1.log spare/z old/model.pt old/notes.txt tree/x/y.txt"
    names += " inner.txt listed.txt first/changed.txt first/dropped.txt"
    for root in (tmp_path / "real", tmp_path / "viewed"):
        for name in names.split():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(name)
    before, expected = contents(tmp_path / "viewed"), edit(tmp_path / "real")
    with private_view.private_view(tmp_path / "view", private_view.shared_places(tmp_path / "view"), pytest.fail):
        assert edit(tmp_path / "viewed") == expected
    assert contents(tmp_path / "viewed") == before


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_files_in_shared_memory_are_no_devices(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with private_view.private_view(tmp_path / "view", private_view.shared_places(tmp_path / "view"), pytest.fail):
            torch.save(1, f"{folder}/model.pt")
        assert not os.listdir(folder)


def test_an_exported_program_is_saved_in_the_view(tmp_path):
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(1),))
    with private_view.private_view(tmp_path / "view", private_view.shared_places(tmp_path / "view"), pytest.fail):
        torch.export.save(program, "model.pt2")
        assert torch.export.load("model.pt2").module()(torch.zeros(1)) == 0
    assert not os.path.exists("model.pt2")


def test_a_command_that_would_remove_real_files_is_not_run(tmp_path):
    (kept := tmp_path / "kept").touch()
    session = Session()
    with private_view.private_view(
        tmp_path / "view", private_view.shared_places(tmp_path / "view"), partial(shell.let_run, session)
    ):
        os.system(f"cd {tmp_path} && rm kept")
        subprocess.run(f"ls {kept} | xargs rm -f", shell=True, check=True)
        subprocess.run(["sh", "-c", f"cd {tmp_path}; rm kept"], check=True)
        os.system(f"sh -c 'rm {kept}'")
    assert kept.exists()
    assert ["was not run" in skip.reason for skip in session.report().not_checked] == [True] * 4


def test_neither_run_finds_the_others_checkpoint_and_only_one_reaches_the_tracker(tmp_path):
    shutil.copy(SCRIPTS / "habits.py", tmp_path)
    (tmp_path / "wandb.py").write_text(
        "import os\ndef init(mode):\n    if mode != 'disabled':\n"
        "        print('sent')\n        assert os.environ['WORLD_SIZE'] == '2'"
    )
    (tmp_path / "out").mkdir()
    torch.save({"epoch": 1}, tmp_path / "out/last.pt")
    before = contents(tmp_path)
    report, output = warm.compare("habits.py", "resuming", ranks=2)
    assert_equal(report, steps=8)
    assert output.count("sent") == 1
    assert {name: value for name, value in contents(tmp_path).items() if "__pycache__" not in name} == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_leaves_no_temporary_data_however_it_ends(number, tmp_path):
    Path("train.py").write_text(
        "import torch\nmodel = torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.0)\nfor step in range(10**9):\n"
        "    optimizer.zero_grad(), model(torch.randn(4, 2)).mean().backward(), optimizer.step()\n"
        "    if step == 5: print('training', flush=True)\n"
    )
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "TMPDIR": scratch, "PYTHONPATH": str(Path(dpaudit.__file__).parents[1])}
        command = [sys.executable, "-m", "dpaudit", "compare", "--gpus=2", "--json=report.json", "train.py"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "training\n"
            process.send_signal(number)
            assert process.stdout.read() == ""
        deadline = time.monotonic() + 120
        while os.listdir(scratch) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert os.listdir(scratch) == []
    assert process.returncode == (3 if number == signal.SIGTERM else -number)
    assert Report.from_json(Path("report.json").read_text()).verdict == "inconclusive"


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"script": "absent.py"}, FileNotFoundError, "absent.py"),
        ({"args": "--epochs 1"}, TypeError, "list of words"),
        ({"ranks": 0}, ValueError, "ranks"),
        ({"ignore": "gradient-mismach"}, ValueError, "did you mean"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        dpaudit.compare_script(**{"script": SCRIPTS / "loop.py", **options})
