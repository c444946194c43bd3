"""A command in the script's place: shell scripts, launchers and console scripts."""

import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from dpaudit import Report
from dpaudit.cli.command_line import script_of
from dpaudit.cli.output import UsageError
from dpaudit.processes.plan import Script

BASH, ENV = shutil.which("bash"), shutil.which("env")
pytestmark = pytest.mark.skipif(os.name != "posix" or not BASH, reason="needs a POSIX shell")


def parsed(*words, ranks=None):
    return script_of(Namespace(command="run", script=list(words), module=False, ranks=ranks))


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("train.py", "#!/bin/sh\n", ["python", "train.py"]),
        ("train", "#!/usr/bin/env python3\n", ["python", "train"]),
        ("train", "import torch\n", ["python", "train"]),
        ("train.sh", "torchrun train.py\n", [BASH, "train.sh"]),
        ("train", "#!/bin/sh -e\r\n", ["/bin/sh", "-e", "train"]),
        ("my train.slurm", f"#!{ENV} bash\n", [ENV, "bash", "my train.slurm"]),
    ],
)
def test_a_file_is_run_by_its_interpreter(write, name, text, command):
    script = parsed(write(name, text), "-m", "a b")
    assert script.command(["python"]) == [*command, "-m", "a b"]
    assert Script.from_words(script.words) == script


def test_programs_are_found_on_the_path_and_variables_may_come_first():
    os.mkdir("bash")  # as a project has a folder with its console script's name
    assert parsed("--", "bash", "train.sh") == Script(BASH, ("train.sh",), is_command=True)
    assert parsed("--", "GPUS=0,1", "bash").command([]) == [ENV, "GPUS=0,1", "bash"]
    assert parsed(sys.executable, "train.py").is_command


def test_a_command_that_cannot_run_is_refused(write, monkeypatch):
    with pytest.raises(UsageError, match="its first line names '/absent/shell'"):
        parsed(write("train.sh", "#!/absent/shell\n"))
    os.chmod(write("bin/torchrun", "#!/bin/sh\n"), 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    with pytest.raises(UsageError, match="leave out --ranks"):
        parsed("torchrun", "train.py", ranks=2)


def test_the_training_among_the_programs_of_a_shell_script_is_compared(python, write):
    write("prepare.py", "import torch\ntorch.save(torch.nn.Linear(2, 4)(torch.randn(64, 2)).data, 'x')")
    write(
        "train.py",
        """
        import torch
        model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.load("x"), 4)
        shape = next(iter(loader)).shape
        for epoch in range(500):
            for batch in loader:
                optimizer.zero_grad()
                model(batch.cuda()).square().mean().backward()
                optimizer.step()
        print("epoch", epoch)
        """,
    )
    root = Path(__file__).parents[2]
    write("train.sh", f"set -e\nexport PYTHONPATH='{root}'\n'{sys.executable}' prepare.py\n'{sys.executable}' train.py")
    result = python("-m", "dpaudit", "compare", "--quick", "--gpus", 2, "--json", "r.json", "--", "bash", "train.sh")
    assert (result.returncode, result.stdout) == (0, "epoch 499\n"), result.stderr
    coverage = Report.from_json(Path("r.json").read_text()).coverage
    assert (coverage.steps, coverage.evaluations) == (10, 0)  # a look at one batch is no evaluation
    assert not Path("x").exists()


def test_the_memory_of_a_shell_script_is_forecast(python, write):
    write("train.py", "import sys, torch\ntable = torch.zeros(int(sys.argv[1]), device='cuda:1')")
    write("train.sh", f"'{sys.executable}' train.py \"$@\"")
    result = python("-m", "dpaudit", "fit", "--gpus", 2, "--json", "r.json", "--", "bash", "train.sh", 2**32)
    assert result.returncode == 0, result.stderr
    assert [(gpu.device, gpu.allocated) for gpu in Report.from_json(Path("r.json").read_text()).memory] == [(1, 2**34)]
