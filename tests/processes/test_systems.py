"""Traits of macOS and Windows, each simulated on the system at hand."""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.torch_version import TorchVersion

import dpaudit
from dpaudit.cli import output
from dpaudit.core import files
from dpaudit.processes import deadlocks, following, pickles, start_methods, stores, systems
from dpaudit.processes.folder import JobFolder, ProcessState
from dpaudit.processes.plan import Plan, Script
from dpaudit.processes.supervisor import run_job
from tests import warm

ROOT = str(Path(dpaudit.__file__).parents[1])


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(systems, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delenv("USE_LIBUV", raising=False)


@pytest.mark.parametrize("loopback", ["lo", "lo0", "Loopback Pseudo-Interface 1"])
def test_gloo_is_given_the_interface_that_has_the_loopback_address(loopback, monkeypatch):
    interfaces = {"lowpan0": [SimpleNamespace(address="192.0.2.1")], loopback: [SimpleNamespace(address="127.0.0.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert systems.gloo_on_loopback() == {"GLOO_SOCKET_IFNAME": loopback}


def test_backslashes_in_a_windows_path_are_kept(on_windows):
    text = r'--data C:\data\new --out "D:\my runs\" --tag #1'
    assert systems.split_arguments(text) == ["--data", r"C:\data\new", "--out", "D:\\my runs\\", "--tag", "#1"]


@given(st.lists(st.text("ab #'\"\\-=")))
def test_arguments_are_split_as_a_posix_shell_would(arguments):
    assert systems.split_arguments(shlex.join(arguments)) == arguments


@pytest.fixture
def files_are_open_elsewhere(monkeypatch):
    """Two of every three attempts to replace or read a file are refused, as Windows does while it is open."""

    def refusing(operation):
        attempts = []

        def attempt(*args):
            attempts.append(args)
            if len(attempts) % 3:
                raise PermissionError(13, "The file is being used by another process")
            return operation(*args)

        return attempt

    for name in ("replace", "read_bytes"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))


def test_nothing_is_lost_while_another_process_has_the_file_open(files_are_open_elsewhere, tmp_path):
    with JobFolder.create(Plan()) as folder:
        folder.write(last := ProcessState("1-1", 1, 0, has_ended=True))
        assert folder.states() == [last]
    pickles.write(tmp_path / "value", 3)
    assert pickles.read(tmp_path / "value") == 3
    output.write(tmp_path / "report.json", "{}")
    assert (tmp_path / "report.json").read_text() == "{}"


def test_a_lasting_refusal_is_raised(monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda seconds: None))
    with pytest.raises(PermissionError):
        files.when_free(refuse)


def test_one_rank_gets_a_store_without_hashstore(monkeypatch, tmp_path):
    monkeypatch.delattr(dist, "HashStore")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    dist.init_process_group("gloo", store=stores.for_one_rank(), rank=0, world_size=1)
    try:
        dist.all_reduce(total := torch.ones(1))
    finally:
        dist.destroy_process_group()
    assert total.item() == 1


def test_the_standard_library_behind_a_link_is_not_the_users_code(tmp_path):
    (link := tmp_path / "opt").symlink_to(sys.base_prefix)
    code = f"""if True:
        import sys
        sys.base_prefix = sys.base_exec_prefix = {str(link)!r}
        sys.modules.pop("sysconfig", None)
        import copy
        from dpaudit.core import frames
        sys.exit(frames.code_owner(copy.__file__) != frames.PLUMBING)
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def write_script(folder, text):
    (script := folder / "train.py").write_text(textwrap.dedent(text))
    return Script(str(script))


def test_a_long_temporary_folder_leaves_room_for_sockets_and_still_gets_the_files(tmp_path):
    (long_folder := tmp_path / ("t" * 90)).mkdir()
    script = """
        import multiprocessing.connection, pathlib, sys, tempfile
        multiprocessing.connection.Listener(str(pathlib.Path(tempfile.mkdtemp(), "manager.sock"))).close()
        pathlib.Path(tempfile.gettempdir(), "path").write_text(tempfile.gettempdir())
    """
    assert not run_job(write_script(tmp_path, script), Plan(), env={"TMPDIR": str(long_folder)}).failed
    assert not Path((long_folder / "path").read_text()).parent.exists()


WITHOUT_LIBUV = """
    import torch.distributed as dist
    original = dist.TCPStore.__init__
    def initialise(store, *args, **options):
        if options.get("use_libuv", True):
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        original(store, *args, **options)
    dist.TCPStore.__init__ = initialise
    from dpaudit.processes import ranks
    import sys
    ranks.main(*sys.argv[1:])
"""


def test_libuv_is_not_turned_off_where_it_is_the_only_backend(on_windows, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.15.1"))
    assert len(list(stores.patches())) == 1
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.16.0"))
    assert list(stores.patches()) == []


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="libuv is TCPStore's only backend")
def test_ranks_meet_and_exchange_evidence_without_libuv(tmp_path):
    script = """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
        model(torch.randn(2, 4)).sum().backward()
    """
    environment = {**os.environ, **systems.gloo_on_loopback(), "USE_LIBUV": "0"}
    (launcher := tmp_path / "launcher.py").write_text(textwrap.dedent(WITHOUT_LIBUV))
    with JobFolder.create(Plan(is_rehearsal=True), supervised=True) as folder:
        done = warm.run(launcher, folder.path, 2, write_script(tmp_path, script).name, env=environment)
        results = [state.results for state in folder.states()]
    assert done.returncode == 0, done.stderr
    assert {call.rank for result in results for call in result.calls} == {0, 1}
    assert not any(result.undecided for result in results)


@pytest.mark.parametrize("linux_default", ["fork", "forkserver"])
def test_a_rehearsal_has_linuxs_default_start_method_unless_the_script_sets_another(linux_default, monkeypatch):
    context = multiprocessing.get_start_method.__self__
    monkeypatch.setattr(context, "_default_context", multiprocessing.get_context("spawn"))  # as on macOS
    monkeypatch.setattr(context, "_actual_context", None)
    monkeypatch.setattr(start_methods, "LINUX_DEFAULT", linux_default)
    with start_methods.default_as_on_linux():
        assert multiprocessing.get_start_method() == linux_default
        context._actual_context = None
        multiprocessing.set_start_method("spawn")
        assert multiprocessing.get_start_method() == "spawn"


@pytest.mark.parametrize(
    ("guard", "target", "advice"),
    [("True", "print", 'under if __name__ == "__main__"'), ("__name__ == '__main__'", "lambda: 0", "lambdas")],
)
def test_a_script_that_relies_on_fork_is_told_what_to_change(tmp_path, monkeypatch, guard, target, advice):
    script = f"""
        import multiprocessing, sys, torch
        if {guard}:
            (worker := multiprocessing.get_context("spawn").Process(target={target})).start()
            worker.join()
            sys.exit(worker.exitcode)
    """
    monkeypatch.setenv("PYTHONPATH", ROOT, prepend=os.pathsep)
    with warm.jobs(subprocess.DEVNULL):
        outcome = run_job(write_script(tmp_path, script), Plan(gpus=2))
    assert outcome.failed and advice in " ".join(skip.reason for skip in outcome.report.not_checked)


def test_a_ddp_script_whose_workers_run_it_again_is_ended_and_told_what_to_change(tmp_path, monkeypatch):
    # The worker gets a store of its own, so that it waits. In the ranks', gloo's ports decide whether it joins again.
    script = """
        import os, torch
        store = f"file://{os.path.abspath(__file__)}.{__name__}"
        torch.distributed.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
        if torch.distributed.get_rank() == 0:
            list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn", timeout=100))
        torch.distributed.barrier()
    """
    monkeypatch.setenv("PYTHONPATH", ROOT, prepend=os.pathsep)
    monkeypatch.setattr(deadlocks, "UNEXPLAINED", deadlocks.EXPLAINED)
    with warm.jobs():
        report = run_job(write_script(tmp_path, script), Plan(), ranks=2).report
    reasons = " ".join(skip.reason for skip in report.not_checked)
    assert report.verdict == "inconclusive" and "dpaudit ended the job" in reasons
    assert 'under if __name__ == "__main__"' in reasons


def test_a_spawned_worker_can_return_an_instance_of_the_scripts_own_class(tmp_path):
    script = """
        import json, multiprocessing, pathlib, sys
        class Batch:
            size = 4
        def load():
            return Batch()
        if __name__ == "__main__":
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pathlib.Path(__file__).with_name("size").write_text(json.dumps(pool.submit(load).result().size))
    """
    with warm.jobs():
        assert not run_job(write_script(tmp_path, script), Plan(), ranks=1).failed
    assert json.loads((tmp_path / "size").read_text()) == 4


def test_the_package_lists_the_patches_of_following():
    listing = sys.modules[following.__package__].__doc__
    assert [patch.name for patch in following._all_patches() if f"{patch.name}``" not in listing] == []
