"""Whole commands behind each barrier: what reaches the real machine, and what the report says."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import dpaudit
from dpaudit import Report
from dpaudit.cli import main
from dpaudit.isolation import choice
from tests import warm
from tests.compare.conftest import assert_equal
from tests.compare.warm import compare
from tests.isolation.conftest import isolated, python, snapshot

DATA_PARALLEL = """\
import os, socket, subprocess, sys, torch
model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 8, 4):
    optimizer.zero_grad()
    model(batch.cuda()).square().mean().backward()
    optimizer.step()
"""
DDP = """\
import os, socket, subprocess, sys, torch, torch.distributed as dist; from torch.utils.data import DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0); WORKER = dict(num_workers=1, multiprocessing_context="fork")  # not the default from Python 3.14
data = torch.utils.data.TensorDataset(torch.randn(16, 4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for (batch,) in torch.utils.data.DataLoader(data, 4, None, DistributedSampler(data), **WORKER):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
SHARED_CHECKPOINT = """\
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "best.pt")
dist.barrier()
model.load_state_dict(torch.load("best.pt", weights_only=True))
dist.destroy_process_group()
"""
UPLOAD = "socket.create_connection(('127.0.0.1', int(sys.argv[1])))\n"


@pytest.fixture(autouse=True)
def old_checkpoint(project, monkeypatch):
    Path("best.pt").write_text("of a week's training")
    monkeypatch.setenv("PYTHONPATH", str(Path(dpaudit.__file__).parents[1]), prepend=os.pathsep)


def script(*parts):
    Path("train.py").write_text("".join(parts))
    return "train.py"


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    """Runs a command in this process. Returns its status, its saved report and its stderr."""
    monkeypatch.setattr(sys, "argv", ["dpaudit"])

    def command(name, *words):
        with warm.jobs():
            status = main([name, "--json", str(saved := tmp_path / "report.json"), *map(str, words)])
        return status, saved.exists() and Report.from_json(saved.read_text()), capfd.readouterr().err

    return command


def test_the_ranks_share_their_files_and_the_report_lists_them(barrier, project, command):
    Path("stale.log").touch()
    script(DDP, "if dist.get_rank() == 0: os.remove('stale.log')\n", SHARED_CHECKPOINT)
    before = snapshot(project)
    status, report, stderr = command("compare", "-v", "--ranks", 2, "train.py")
    assert_equal(report, steps=2)
    assert (status, snapshot(project)) == (0, before)
    assert (report.isolation.barrier, report.isolation.removed) == (barrier, ("stale.log",))
    assert report.isolation.written[0] == "best.pt"
    for text in (stderr, report.to_html().lower()):
        assert "isolated by" in text and "a real run would have written" in text and "stale.log" in text


def test_a_final_upload_is_refused_at_once_and_the_audit_passes(barrier, server):
    ending = f"if dist.get_rank() == 0: {UPLOAD}dist.barrier()\n"
    report, output = compare(script(DDP, ending), server.address[1], ranks=2)
    assert "hostname of the client socket" not in output
    assert not server.was_reached()
    assert_equal(report, steps=2)
    refusal = report.not_checked[0]
    assert refusal.what == f"the connection to 127.0.0.1:{server.address[1]} (train.py:11)"
    assert "--allow-network" in refusal.reason


@pytest.mark.parametrize(
    "parts", [("import socket, sys, torch\n", UPLOAD, DATA_PARALLEL), (DATA_PARALLEL, "    ", UPLOAD)]
)
def test_a_refusal_that_cuts_the_training_short_is_inconclusive(parts, server, command):
    status, report, stderr = command("run", "--quick", "--gpus", 2, script(*parts), server.address[1])
    assert (status, report.verdict, server.was_reached()) == (2, "inconclusive", False)
    assert f"dpaudit: the connection to 127.0.0.1:{server.address[1]}" in stderr


def test_a_final_upload_of_a_data_parallel_script_passes(server):
    report, _ = compare(script(DATA_PARALLEL, UPLOAD, "print('done')\n"), server.address[1], gpus=2)
    assert_equal(report, steps=3)
    assert (report.verdict, server.was_reached()) == ("passed", False)


def test_a_refusal_before_the_evaluation_is_inconclusive(server, command):
    script(DATA_PARALLEL, UPLOAD, "print(model.eval()(batch.cuda()))\n")
    status, report, stderr = command("compare", "--quick", "--gpus", 2, "train.py", server.address[1])
    assert (status, report.verdict, server.was_reached()) == (2, "inconclusive", False)
    assert any("before code that may train or evaluate" in entry.reason for entry in report.undecided), stderr


def test_torchs_compiled_writers_change_no_real_file(barrier, project):
    shared_memory = tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    script(
        "import json, sys, torch\n"
        "torch.export.save(torch.export.export(torch.nn.Tanh(), (torch.ones(1),)), 'model.pt2')\n"
        "assert torch.export.load('model.pt2').module()(torch.zeros(1)) == 0\n"
        "with torch.profiler.profile() as profile: torch.ones(1)\n"
        "profile.export_chrome_trace('trace.json')\n"
        "assert json.load(open('trace.json'))['traceEvents']\n"
        "for path in ('best.pt', sys.argv[1] + '/model.pt'):\n"
        "    torch.serialization.save(torch.ones(2), path)\n"
        "    assert torch.load(path, weights_only=True).tolist() == [1, 1]\n",
    )
    before = snapshot(project)
    with shared_memory as folder, isolated(sys.executable, "train.py", folder) as (run, process):
        assert process.returncode == 0, process.stderr
        assert (snapshot(project), os.listdir(folder), run.refusals()) == (before, [], [])


def test_a_fault_of_the_script_after_a_refusal_that_it_caught_is_its_own(server, command):
    ending = f"try: {UPLOAD}except OSError: pass\nraise ValueError\n"
    assert command("run", "--quick", "--gpus", 2, script(DATA_PARALLEL, ending), server.address[1])[0] == 3


def test_a_cached_file_of_the_hub_loads_and_a_missing_one_is_explained(barrier, server, command, monkeypatch, tmp_path):
    pytest.importorskip("huggingface_hub")
    repository = tmp_path / "cache/models--team--model"
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.address[1]}")
    script(
        "import torch\nfrom huggingface_hub import hf_hub_download\n"
        "assert open(hf_hub_download('team/model', 'config.json')).read() == '{}'\n"
        "hf_hub_download('team/model', 'weights.pt')\n"
    )
    status, report, _ = command("run", "--quick", "train.py")
    assert (status, server.was_reached()) == (2, False)
    assert [entry.what for entry in report.not_checked if "--allow-network" in entry.reason] == [
        f"the connection to 127.0.0.1:{server.address[1]} (train.py:4)"
    ]


def test_trackers_ignore_the_server_that_the_script_names(barrier):
    Path("mlflow.py").write_text(
        "class MlflowClient:\n    def __init__(self, tracking_uri=None): assert tracking_uri.startswith('sqlite')\n"
    )
    Path("wandb.py").write_text("def init(mode): assert mode == 'disabled'\n")
    start = "import mlflow, wandb\nmlflow.MlflowClient('http://127.0.0.1:1'), wandb.init(mode='online')\n"
    assert_equal(compare(script(start, DATA_PARALLEL), gpus=2)[0], steps=3)


def test_a_process_of_the_run_lists_only_the_runs_own_changes(barrier, project):
    Path("old.txt").touch()
    source = """
        from dpaudit.isolation.changes import list_changes
        from dpaudit.isolation.settings import enclosing_runs
        open("new.txt", "w").close()
        print(*(path for path in list_changes(enclosing_runs()[-1]).written if "__pycache__" not in path))
    """
    with python(source) as (_, done):
        assert done.stdout.split() == [str(project.resolve() / "new.txt")], done.stderr


def test_the_two_runs_share_no_lock(barrier):
    """Each run holds the lock while it trains, and neither can finish without the other."""
    Path("cache.lock").touch()
    start = "import fcntl\nfcntl.flock(lock := open('cache.lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
    assert_equal(compare(script(start, DATA_PARALLEL), gpus=2)[0], steps=3)


def test_with_the_network_allowed_one_run_downloads_and_only_the_download_is_kept(barrier, project):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"samples")

    start = (
        "import os, sys, time, urllib.request\nopen('early.log', 'w').close(), time.sleep(0.02)\n"
        "if not os.path.exists('data/set'):\n    os.mkdir('data')\n"
        "    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))\n"
        "    open('data/set', 'wb').write(opener.open(sys.argv[1]).read())\n"
        "assert open('data/set').read() == 'samples'\n"
    )
    script(start, DATA_PARALLEL, "torch.save(1, 'best.pt'), torch.save(1, 'last.pt')\n")
    before = snapshot(project)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        report, _ = compare("train.py", f"http://127.0.0.1:{mock.server_port}/set", gpus=2, allow_network=True)
        mock.shutdown()
    assert_equal(report, steps=3)
    assert (requests, report.isolation.downloads) == (["/set"], ("data/set",))
    assert Path("data/set").read_text() == "samples"
    shutil.rmtree("data")
    assert snapshot(project) == before


def test_without_a_barrier_nothing_starts_until_the_user_says_so(monkeypatch, command):
    monkeypatch.setattr(choice, "_BARRIERS", {})
    monkeypatch.delenv(choice.CHOSEN_BARRIER, raising=False)
    script("import os\nos.remove('best.pt')\n", DATA_PARALLEL)
    for words in (["compare"], ["run", "--quick"]):
        status, _, stderr = command(*words, "--gpus", 2, "train.py")
        assert status == 2 and "WSL" in stderr and "--no-isolation" in stderr
    assert Path("best.pt").exists()
    status, report, _ = command("run", "--quick", "--no-isolation", "--gpus", 2, "train.py")
    assert (status, Path("best.pt").exists()) == (0, False)
    assert "not isolated" in str(report)


def test_secrets_stay_out_of_the_report(barrier, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", key := "made-up-0123456789abcdef")
    ending = (
        "os.system(f'true login {os.environ[\"TRACKER_API_KEY\"]}; touch {sys.argv[2]}')\n"
        "assert torch.cuda.device_count() > 1, f'{sys.argv[2]} is no {os.environ[\"TRACKER_API_KEY\"]}'\n"
    )
    report, _ = compare(script(DATA_PARALLEL, ending), "--password", "swordfish", gpus=2)
    assert "*** is no $TRACKER_API_KEY" in report.to_json()
    for text in (report.to_json(), report.to_html()):
        assert key not in text and "swordfish" not in text


def test_a_lack_of_space_for_the_tape_is_named(command):
    start = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))\n"
    wide = DATA_PARALLEL.replace("Linear(4, 1)", "Linear(4, 2**17)")
    status, report, _ = command("compare", "--gpus", 2, script(start, wide))
    assert status == 2
    assert report.undecided and all("TMPDIR" in entry.reason for entry in report.undecided), report


def test_the_ranks_of_an_outer_torchrun_meet_and_share_their_files(barrier, project, server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script(DDP, f"try: {UPLOAD}except OSError: pass\n", SHARED_CHECKPOINT)
    before = snapshot(project)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    rehearsal = ["-m", "dpaudit", "run", "--quick", "--json", str(tmp_path / "report.json"), "train.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    process = warm.run(*torchrun, *rehearsal, server.address[1], env=environment)
    assert process.returncode == 0, process.stderr
    assert (snapshot(project), server.was_reached()) == (before, False)
    assert json.loads((tmp_path / "report.json").read_text())["isolation"]["barrier"] == barrier


@pytest.mark.gpu
@pytest.mark.parametrize("words", [[], ["--ranks", "1"]])
def test_compare_runs_isolated_on_a_real_gpu(words, barrier, project, tmp_path):
    """Each run computes on the card, with a pinning loader's workers and NCCL, and then saves over a checkpoint."""
    script(
        "import os, torch, torch.distributed as dist\n"
        "if 'RANK' in os.environ:\n"
        "    dist.init_process_group('nccl'), dist.all_reduce(torch.ones(1, device='cuda'))\n"
        "    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())\n"
        "else:\n"
        "    model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda(), device_ids=[0, 0])\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for batch in torch.utils.data.DataLoader(torch.randn(24, 4), 8, num_workers=2, pin_memory=True):\n"
        "    optimizer.zero_grad(), model(batch.cuda()).square().mean().backward(), optimizer.step()\n"
        "torch.save(model.state_dict(), 'best.pt')\n"
        "print('trained on', torch.cuda.get_device_name(), torch.load('best.pt')['module.bias'].device)\n"
    )
    before = snapshot(project)
    arguments = ["compare", *words, "--json", tmp_path / "report.json", "train.py"]
    process = subprocess.run([sys.executable, "-m", "dpaudit", *arguments], capture_output=True, text=True)
    report = Report.from_json((tmp_path / "report.json").read_text())
    assert "trained on" in process.stdout and "cuda:0" in process.stdout, process.stderr
    assert (snapshot(project), report.isolation.barrier) == (before, barrier)
    assert "best.pt" in report.isolation.written
    assert not [entry for entry in report.not_checked if "refused" in entry.reason], report
    assert process.returncode == 2 if words else report.steps, report  # one rank leaves nothing to compare
