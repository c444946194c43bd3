"""Whole command lines: torchrun, two nodes, --ranks, and scripts that use accelerate."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import dpaudit
from tests.distributed.jobs import free_port

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(sys.path),
}
PRELUDE = """
import os, signal
from tests.distributed.jobs import *
rank = int(os.environ["RANK"])
"""


def start(folder, launcher, script, **variables):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(script))
    command = [sys.executable, *launcher, "-m", "dpaudit", "run", "--json", "report.json", "train.py"]
    environment = {**ENVIRONMENT, "PYTHONPATH": f"{ROOT}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}", **variables}
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def torchrun(port, *options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options]


def report_in(folder):
    return dpaudit.Report.from_json((folder / "report.json").read_text())


def test_two_nodes_make_one_report(tmp_path):
    script = """
        dist.init_process_group("gloo")
        train(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset(), rank=int(os.environ["LOCAL_RANK"]))))
    """
    port, folders = free_port(), [tmp_path / "first", tmp_path / "second"]
    nodes = [
        start(folder, torchrun(port, "--nnodes=2", f"--node-rank={node}", "--nproc-per-node=2"), script)
        for node, folder in enumerate(folders)
    ]
    outputs = [node.communicate(timeout=180)[0] for node in nodes]
    assert [output.count("error[duplicate-data]") for output in outputs] == [1, 0], outputs
    assert not (folders[1] / "report.json").exists()
    report = report_in(folders[0])
    assert [call.rank for call in report.calls] == [0, 1, 2, 3]
    assert "the sampler's rank is 0 on ranks 0 and 2 and 1 on ranks 1 and 3" in report.findings[0].notes


@pytest.mark.parametrize("launched", [True, False], ids=["store in torchrun", "store in rank 0"])
def test_rank_one_reports_when_rank_zero_is_killed(tmp_path, launched):
    script = """
        dist.init_process_group("gloo")
        train(batches())
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    port = free_port()
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    if launched:
        processes = [start(tmp_path, torchrun(port, "--nproc-per-node=2"), script)]
    else:
        processes = [start(tmp_path, [], script, RANK=rank, **variables) for rank in "01"]
    output = "".join(process.communicate(timeout=180)[0] for process in processes)
    report = report_in(tmp_path)
    assert "it was killed by SIGKILL" in output
    assert report.verdict == "inconclusive"
    assert 1 in {call.rank for call in report.calls}
    assert any(skip.what.endswith("rank 0") and "partial" in skip.reason for skip in report.not_checked)


def test_a_hang_is_diagnosed_while_it_lasts(tmp_path):
    script = """
        dist.init_process_group("gloo")
        train(DataLoader(dataset(16 + 4 * rank), 4))
        dist.barrier()
    """
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = [start(tmp_path, [], script, RANK=rank, **variables) for rank in "01"]
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "report.json").exists() or not report_in(tmp_path).findings:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        (timeout := threading.Timer(60, processes[0].kill)).daemon = True
        timeout.start()
        assert any(line.endswith("the job is stuck\n") for line in processes[0].stdout)
        diagnosis = processes[0].stdout.readline()
        timeout.cancel()
        assert [process.poll() for process in processes] == [None, None]
    finally:
        for process in processes:
            process.kill()
    for process in processes:
        process.communicate()
    assert report_in(tmp_path).findings[0].rule == "uneven-steps"
    assert diagnosis.startswith("error[uneven-steps]")


@pytest.mark.parametrize("handling", ["raise", "sys.exit(1)"], ids=["uncaught", "turned into an exit, as by Hydra"])
def test_a_rank_that_fails_and_leaves_its_group_at_exit_has_not_finished(tmp_path, handling):
    script = f"""
        import atexit, sys
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
        train(DataLoader(dataset(), 4, sampler=DistributedSampler(dataset())))
        try:
            assert rank == 0, "own bug"
        except AssertionError:
            {handling}
        dist.barrier()
    """
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    for process in [start(tmp_path, [], script, RANK=rank, **variables) for rank in "01"]:
        process.communicate(timeout=180)
    report = report_in(tmp_path)
    assert not report.findings and any("own bug" in skip.reason for skip in report.not_checked), report


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    script = """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = net()
        loaders = DataLoader(dataset(37), 4, shuffle=True), DataLoader(dataset(11), 4), DataLoader(dataset(13), 4)
        model, optimizer, loader, trimmed, padded = accelerator.prepare(model, sgd(model), *loaders)
        for epoch in range(2):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(x), y))
                    optimizer.step()
                    optimizer.zero_grad()
        with torch.no_grad():
            for x, y in padded:
                accelerator.gather(model(x).argmax(1) == y)
            for x, y in trimmed:
                accelerator.gather_for_metrics(model(x).argmax(1) == y)
    """
    output = start(tmp_path, torchrun(free_port(), "--nproc-per-node=2"), script).communicate(timeout=180)[0]
    report = report_in(tmp_path)
    assert [finding.message for finding in report.findings] == [
        "evaluation covers 16 samples, but the dataset has 13"
    ], output
    assert [call.count for call in report.calls] == [14, 14]


@pytest.mark.parametrize(("options", "status"), [([], 1), (["--mended"], 0)])
def test_the_example_runs_on_virtual_gpus(tmp_path, options, status):
    command = [sys.executable, "-m", "dpaudit", "run", "--ranks=2", "--gpus=2", "--json=report.json"]
    done = subprocess.run(
        [*command, ROOT / "examples/ddp_training.py", *options],
        cwd=tmp_path,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == status, done.stderr
    assert "epoch 2" in done.stdout
    rules = {finding.rule for finding in report_in(tmp_path).findings}
    assert rules == ({"stale-shuffle", "per-replica-norm"} if status else set())
