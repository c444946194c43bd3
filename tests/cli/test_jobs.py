"""``dpaudit run`` follows a job to its end, and brings a stuck one to an end."""

import os
import signal
from pathlib import Path

import pytest

from dpaudit import Report
from dpaudit.processes import deadlocks, supervisor
from tests.cli.test_run import FAULTY
from tests.distributed.jobs import free_port

RANKS = """
    import os, sys, time, torch, torch.distributed as dist

    rank = int(os.environ["RANK"])
    with open(f"pid{rank}", "w") as file:
        file.write(str(os.getpid()))

    def begin():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))  # once collected, it reduces nothing
        model(torch.randn(2, 4)).sum().backward()
"""


def report():
    return Report.from_json(Path("report.json").read_text())


def assert_no_rank_is_left():
    for rank in (0, 1):
        with pytest.raises(ProcessLookupError):
            os.kill(int(Path(f"pid{rank}").read_text()), 0)


def test_threads_exit_handlers_and_os_exit_are_all_audited(run_afresh, write):
    script = """
        import atexit, os, threading, time

        def call(size):
            torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())(torch.randn(size, 2).cuda())

        atexit.register(lambda: (call(6), os._exit(0)))
        import torch
        threading.Thread(target=lambda: (threading.main_thread().join(), call(4))).start()
    """
    result = run_afresh("--gpus", 2, "--json", "report.json", "--html", "report.html", write("train.py", script))
    assert result.returncode == 0, result.stderr
    assert [call.inputs[0].shape for call in report().calls] == [(4, 2), (6, 2)]
    assert Path("report.html").exists()


def test_a_worker_that_outlives_the_script_is_waited_for_and_its_crash_is_told(run, write):
    write("worker.py", FAULTY, "step()\nos.abort()")
    script = write("train.py", "import subprocess, sys\nsubprocess.Popen([sys.executable, 'worker.py'])")
    result = run("--json", "report.json", "--ignore", "cross-sample-op", script)
    assert (result.returncode, len(report().calls)) == (2, 1), result.stderr
    assert "killed or crashed" in report().undecided[0].reason


def test_a_slow_worker_is_waited_for_even_if_the_script_has_been_audited_itself(run, write):
    write("worker.py", "import time\nwhile time.process_time() < 1.5: pass\n", FAULTY, "step()")
    script = write(
        "train.py", FAULTY, "import subprocess, sys\nstep()\nsubprocess.Popen([sys.executable, 'worker.py'])"
    )
    result = run("--json", "report.json", "--ignore", "cross-sample-op", script)
    assert (result.returncode, sum(call.count for call in report().calls)) == (0, 2), result.stderr


def test_a_script_that_needs_a_real_gpu_is_not_blamed(run, write, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run("--gpus", 1, "--json", "report.json", write("train.py", "import torch\ntorch.cuda.CUDAGraph()"))
    assert result.returncode == 2, result.stderr
    assert ["cannot emulate" in skip.reason for skip in report().not_checked] == [True]


def test_a_diagnosed_deadlock_is_ended(run, write):
    script = write("train.py", RANKS, "begin()\ndist.recv(torch.zeros(1), 0) if rank else dist.barrier()")
    result = run("--ranks", 2, "--json", "report.json", script)
    assert result.returncode == 1, result.stderr
    assert [finding.rule for finding in report().findings] == ["collective-mismatch"]
    assert [skip.reason for skip in report().undecided] == ["dpaudit ended the job, which was deadlocked"]
    assert_no_rank_is_left()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("UNEXPLAINED", "WORTH_SHOWING"):
        monkeypatch.setattr(deadlocks, name, deadlocks.EXPLAINED)


def test_a_rank_that_waits_for_one_that_has_left_is_ended_and_shown(run, write, impatient):
    result = run("--ranks", 2, "--json", "report.json", write("train.py", RANKS, "if rank: begin()"))
    assert result.returncode == 2, result.stderr
    assert 'rank 1, MainThread at train.py:9: dist.init_process_group("gloo")' in report().undecided[0].reason
    assert_no_rank_is_left()


def test_waiting_for_work_is_waiting_in_a_collective_however_it_is_written(run, write, impatient):
    script = "dist.init_process_group('gloo')\nfinish = dist.irecv(torch.zeros(1), 1 - rank).wait\nfinish()"
    result = run("--ranks", 2, "--json", "report.json", write("train.py", RANKS, script))
    assert "dpaudit ended the job" in report().undecided[0].reason, result.stderr


def test_a_wait_that_may_yet_end_is_shown_and_a_signal_ends_it(run, write, impatient, monkeypatch):
    def show(*words, **options):
        print(*words, **options)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(supervisor, "print", show, raising=False)
    script = write("train.py", RANKS, "begin()\ndist.barrier() if rank else time.sleep(500)  # not work.wait()")
    result = run("--ranks", 2, "--json", "report.json", script)
    _, *places = result.stderr[result.stderr.index("the job is waiting") :].splitlines()[:3]
    assert [place.split(": ")[0] for place in places] == [f"  rank {rank}, MainThread at train.py:13" for rank in "01"]
    assert (result.returncode, report().verdict, len(report().calls)) == (3, "inconclusive", 2)
    assert "received SIGTERM; it stood still at rank 0" in report().undecided[-1].reason
    assert_no_rank_is_left()


def test_a_signal_that_also_ends_the_loaders_workers_leaves_no_traceback(run, write):
    script = """
        import multiprocessing
        begin()
        for _ in torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"):
            os.system(f"(sleep 0.2; kill {os.getpid()} {multiprocessing.active_children()[0].pid}) &")
            time.sleep(500)
    """
    result = run("--ranks", 2, write("train.py", RANKS, script))
    assert result.returncode == 3 and "Traceback" not in result.stderr, result.stderr


def test_a_killed_rank_is_never_a_pass(run, write):
    result = run("--ranks", 2, "--json", "report.json", write("train.py", RANKS, "begin()\nrank and os.abort()"))
    assert (result.returncode, report().verdict) == (3, "inconclusive"), result.stderr
    assert any("rank 1" in skip.what for skip in report().undecided)


def test_forked_ranks_are_seeded_apart_and_end_as_python_does(run, write):
    script = """
        import atexit, numpy, random
        left_open = open(f"draws{rank}", "w")
        atexit.register(print, torch.rand(1).item(), numpy.random.rand(), random.random(), file=left_open)
    """
    run("--ranks", 2, write("train.py", RANKS, script))
    first, second = (Path(f"draws{rank}").read_text().split() for rank in (0, 1))
    assert len({*first, *second}) == 6


def test_ranks_that_use_a_set_go_through_it_in_different_orders(run_afresh, write, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    script = "names = dict.fromkeys('abcdefghijkl').keys()\nprint(''.join(names & names) + '\\n', end='')"
    result = run_afresh("--ranks", 2, write("train.py", script))
    assert len(set(result.stdout.split())) == 2, result.stderr


def test_torchrun_under_dpaudit_with_a_restart(run, write):
    script = """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3).cuda())
        dist.all_reduce(model(torch.randn(2, 4).cuda()).sum().detach().cpu())
    """
    write(
        "train.py", "import os, sys\nos.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and sys.exit(1)\n", RANKS, script
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=gpu", "--max-restarts=1", "--master-addr=127.0.0.1"]
    result = run("--gpus", 2, "--json", "report.json", *launcher, f"--master-port={free_port()}", "train.py")
    assert result.returncode == 3, result.stderr
    assert [(finding.rule, finding.ranks) for finding in report().findings] == [("nccl-refusal", (0, 1))]


@pytest.mark.gpu
def test_forked_ranks_can_start_cuda(run_afresh, write):
    result = run_afresh("--ranks", 2, write("train.py", RANKS, "begin()\nprint(torch.ones(1).cuda().item(), end=' ')"))
    assert result.stdout.count("1.0") == 2, result.stderr
