import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

FAULTY = """
    import os, sys, time, torch

    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean()

    def step():
        torch.nn.DataParallel(model)(torch.randn(6, 4))

    model = Centred()
"""
SELF_PORTRAIT = """
    import atexit, pickle, sys
    import neighbour

    class Thing:
        pass

    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, len(pickle.dumps(Thing)))
    print(vars(sys.modules["__main__"]) is globals(), sorted(globals().keys() - ["__annotations__"]))
"""


def saved():
    return json.loads(Path("report.json").read_text())


def saved_rules():
    return [finding["rule"] for finding in saved()["findings"]]


@pytest.mark.parametrize("start", [["my app/main.py"], ["-m", "pkg.tool"], ["pkg"]], ids=" ".join)
@pytest.mark.parametrize("launch", [[], ["--ranks", 1]], ids=["alone", "forked"])
def test_the_script_sees_what_python_would_give_it(run, run_afresh, python, write, start, launch):
    for folder in ("my app", "pkg", "."):
        write(f"{folder}/neighbour.py", "")
    for name in ("my app/main.py", "pkg/tool.py", "pkg/__main__.py"):
        write(name, SELF_PORTRAIT)
    words = [*start, "--gpus", "9", "-h", "--", "-m", "two words", "$HOME", ""]
    expected = python(*words).stdout
    assert "'--gpus', '9'" in expected
    result = (run if launch else run_afresh)(*launch, *words)
    assert result.stdout == expected
    assert result.returncode == 2
    assert "called no DataParallel" in result.stderr
    assert "add --gpus 2" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit()", 1, "cross-sample-op"),
        ("sys.exit(7)", 3, "exited with status 7"),
        ("sys.exit('no data')", 3, "no data"),
        ("os.mkdir('away'); os.chdir('away'); sys.stderr = sys.stdout; 1 / 0", 3, "raised ZeroDivisionError"),
    ],
)
def test_the_report_comes_however_the_script_ends(run, write, ending, status, words):
    result = run("--gpus", 2, "--json", "report.json", write("train.py", FAULTY, f"step()\n{ending}"))
    assert result.returncode == status
    assert words in result.stderr
    assert "error[cross-sample-op]" in result.stderr
    assert saved_rules() == ["cross-sample-op"]


def test_a_traceback_starts_in_the_script_and_mixing_is_explained(run_afresh, write):
    result = run_afresh("--gpus", 2, write("train.py", "import torch\nx = torch.ones(2).cuda()\nx + torch.ones(2)"))
    assert result.returncode == 3
    assert result.stderr.splitlines()[1].endswith('train.py", line 3, in <module>')
    assert "the tensor on cuda:0 comes from train.py:2: x = torch.ones(2).cuda()" in result.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda sent: sent.name)
def test_a_signal_leaves_a_report(write, sent):
    script = write("train.py", FAULTY, "step()\nprint('ready', flush=True)\ntime.sleep(100)")
    with subprocess.Popen(
        [sys.executable, "-m", "dpaudit", "run", "--json", "report.json", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
        start_new_session=True,  # in a terminal's foreground, SIGINT would be taken for Ctrl-C
    ) as process:
        assert process.stdout.readline() == "ready\n"
        while not saved_rules():
            time.sleep(0.05)
        process.send_signal(sent)
        _, errors = process.communicate(timeout=60)
    assert saved_rules() == ["cross-sample-op"]
    assert sorted(os.listdir()) == ["report.json", "train.py"]
    assert [skip["what"] for skip in saved()["not_checked"]] == ["the rest of the script"]
    if sent != signal.SIGKILL:
        assert process.returncode == 3
        assert "error[cross-sample-op]" in errors


@pytest.mark.parametrize(("catches", "calls"), [("Exception", 3), ("BaseException", 4)])
def test_steps_ends_an_endless_script(run, write, catches, calls):
    script = write("train.py", FAULTY, f"while True:\n    try: step()\n    except {catches}: pass")
    result = run("--steps", 3, "--json", "report.json", "--html", "out/report.html", "--fail-on", "never", script)
    assert result.returncode == 0
    assert "--steps ended it after 3 audited calls" in result.stderr
    assert saved()["calls"][0]["count"] == calls
    assert {"what": "the rest of the script", "kind": "limit"}.items() <= saved()["not_checked"][-1].items()
    assert "cross-sample-op" in Path("out/report.html").read_text()


def test_forked_children_print_no_report_and_can_be_terminated(run, write):
    ending = """
        import multiprocessing
        step()
        started = (fork := multiprocessing.get_context("fork")).Event()
        child = fork.Process(target=lambda: (started.set(), time.sleep(100)))
        child.start(); started.wait(); child.terminate(); child.join()
        print(child.exitcode, flush=True)
        if os.fork():
            os.wait()
    """
    result = run("--ignore", "cross-sample-op", write("train.py", FAULTY, ending))
    assert (result.returncode, result.stdout) == (0, "-15\n")
    assert result.stderr.count("your code passed") == 1


def test_operation_checks_alone_count_as_an_audit(run, write):
    result = run("--check-ops", write("train.py", "import torch\ntorch.ones(3)[torch.tensor([1])]"))
    assert result.returncode == 0, result.stderr


DISTRIBUTED = """
    import os, sys, torch
    from torch.utils.data import DataLoader

    def train(rank):
        torch.distributed.init_process_group("nccl", **({} if "RANK" in os.environ else meeting(rank)))
        torch.cuda.set_device(rank)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[rank])
        for batch in DataLoader(torch.randn(32, 2), batch_size=4):
            model(batch.cuda()).sum().backward()
        if rank == 1:
            print(sys.argv[1:], model.module.weight.device)
        assert "--fail" not in sys.argv or rank == 0

    def meeting(rank):
        return {"init_method": f"file://{os.getcwd()}/meeting", "rank": rank, "world_size": 2}

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train(int(os.environ["LOCAL_RANK"]))
        else:
            torch.multiprocessing.spawn(train, nprocs=torch.cuda.device_count())
"""


def test_several_processes_give_one_report(run, write):
    result = run("--ranks", 2, "--gpus", 2, "--json", "report.json", write("train.py", DISTRIBUTED), "--n", "$${x}")
    assert result.returncode == 1, result.stderr
    assert "['--n', '$${x}'] cuda:1\n" in result.stdout
    assert result.stderr.count("[duplicate-data]") == 1
    assert {call["rank"] for call in saved()["calls"]} == {0, 1}


@pytest.mark.parametrize("launch", [["--ranks", 2], []], ids=["ranks", "spawn"])
def test_steps_ends_every_process(run, write, launch, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    options = ["--gpus", 2, "--steps", 3, "--json", "report.json", "--ignore", "duplicate-data"]
    result = run(*launch, *options, write("train.py", DISTRIBUTED))
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert [(call["rank"], call["count"]) for call in saved()["calls"]] == [(0, 3), (1, 3)]
    assert result.stderr.count("(1 ignored") == 1


def test_a_failed_rank_fails_the_job(run, write):
    result = run("--ranks", 2, "--gpus", 2, write("train.py", DISTRIBUTED), "--fail")
    assert result.returncode == 3
    assert "AssertionError" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "cannot open 'absent.py'"),
        (["--", "absent-launcher", "train.py"], "no such command on the PATH"),
        (["-m", "absent.tool"], "no module named 'absent.tool'"),
        (["--gpus", "0,1", "train.py"], "expected a count of 1 or more"),
        (["--gpus", "999", "train.py"], "between 1 and 256"),
        (["--quick", "--time-budget", "0", "train.py"], "expected a time above zero"),
        (["--time-budget", "5m", "train.py"], "--time-budget is for --quick"),
        (["--steps", "0", "train.py"], "expected a count of 1 or more"),
        (["--ignore", "scalar-gahter", "train.py"], "did you mean 'scalar-gather'"),
        (["--json", "train.py"], "will not write a report over 'train.py'"),
        (["--json", ".", "train.py"], "is a directory"),
        (["--json", "train.py/report.json", "train.py"], "not a writable directory"),
    ],
)
def test_wrong_usage_is_refused_before_the_script_runs(command, write, words, message):
    write("train.py", "open('ran', 'w')")
    result = command("run", *words)
    assert result.returncode == 2
    assert message in result.stderr
    assert os.listdir() == ["train.py"]


def test_log_prints_the_chunks_of_each_call(run, write):
    write("train.py", FAULTY + "\n    model.cuda(), step(), step()\n")
    lines = [line for line in run("--gpus", 2, "--log", "all", "train.py").stderr.splitlines() if " call " in line]
    assert [line.partition(", batch axis")[0] for line in lines] == [
        f"dpaudit: Centred call {number} on 2 virtual GPUs: args[0] (6, 4) -> 2 x (3, 4)" for number in (1, 2)
    ]
