"""The user's files, trackers and temporary folder are left as they were."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import dpaudit
from dpaudit import Report
from tests.compare import warm
from tests.compare.conftest import SCRIPTS, assert_equal


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def test_neither_run_finds_the_others_checkpoint_and_neither_reaches_the_tracker(tmp_path):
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
    assert "sent" not in output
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
