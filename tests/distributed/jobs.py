"""Runs a function as a job of real processes on loopback. They are forked from a server that has imported torch."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dpaudit
from dpaudit.distributed.job import is_reporter

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "dpaudit.api.watch", "pytest", __name__]
)


@dataclass
class Outcome:
    reports: dict  # by rank, from those that took themselves for the reporter
    values: dict
    errors: dict

    @property
    def report(self):
        (report,) = self.reports.values()
        return report

    @property
    def loud(self):
        return [finding for finding in self.report.findings if finding.severity != "info"]

    def only(self, rule, *words):
        """The job's one finding, which must be of this rule and say these words."""
        assert [finding.rule for finding in self.loud] == [rule], (self.report, self.errors)
        (finding,) = self.loud
        for word in words:
            assert word in " ".join([finding.message, *finding.notes, finding.help]), self.report
        return finding

    def blames(self, rule, *words):
        assert "# culprit" in self.only(rule, *words).location.source, self.report

    def is_quiet(self, skipped=None):
        assert not self.errors
        assert not self.loud, self.report
        assert skipped is None or skipped in " ".join(map(str, self.report.not_checked)), self.report
        return True


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(script, args, rank, world, port, folder, timeout, watch, backend, ready):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers
    torch.set_num_threads(1)
    torch.manual_seed(0)
    result = {}

    def job():
        ready.wait()
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        result["value"] = script(rank, *args)

    watcher = None if watch is None else dpaudit.watch(**{"on_finding": "record", **watch})
    try:
        if watcher is None:
            job()
        else:
            with watcher:
                job()
    except Exception:
        result["error"] = traceback.format_exc()
    if watcher and is_reporter():
        result["report"] = watcher.report.to_json()
    torch.save(result, Path(folder, str(rank)))


def run(script, *args, world=2, timeout=30, watch=(), backend="gloo"):
    """Call ``script(rank, *args)`` on every rank, under ``dpaudit.watch(**watch)`` unless that is None."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=torch.__version__ >= "2.8"
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = (
            world,
            port,
            folder,
            timeout,
            None if watch is None else dict(watch),
            backend,
            CONTEXT.Barrier(world),
        )
        ranks = [CONTEXT.Process(target=_rank, args=(script, args, rank, *settings)) for rank in range(world)]
        deadline = time.monotonic() + 120
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(deadline - time.monotonic())
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung
        results = {int(file.name): torch.load(file, weights_only=False) for file in Path(folder).iterdir()}
    del store
    parts = [{rank: one[key] for rank, one in results.items() if key in one} for key in ("report", "value", "error")]
    return Outcome({rank: dpaudit.Report.from_json(text) for rank, text in parts[0].items()}, *parts[1:])


def dataset(size=32):
    generator = torch.Generator().manual_seed(size)
    return TensorDataset(torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator))


def net(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, **options})


def batches(data=None, epochs=2, batch_size=4, **options):
    """Properly sharded and reshuffled."""
    data = dataset() if data is None else data
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size, sampler=sampler, **options)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(loader, epochs=1, model=None):
    model = DDP(net()) if model is None else model
    optimizer = sgd(model)
    for _ in range(epochs):
        for x, y in loader:
            step(model, optimizer, x, y)
    return model
