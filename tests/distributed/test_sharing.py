"""shared-randomness, state-mismatch and shared-file in real jobs."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.distributed.jobs import batches, dataset, net, run, sgd, step, train


def perturbs(rank, how):
    model = DDP(net(nn.Dropout(0.5 * (how == "dropout"))))
    optimizer = sgd(model)
    torch.manual_seed(rank * (how == "own seed"))  # culprit
    for x, y in batches():
        if how in ("one seed", "own seed"):
            x = x + torch.randn_like(x)
        elif how == "sliced":
            x = x + torch.randn(8, 6)[rank::2]
        elif how == "mixup":
            x = x.lerp(x[torch.randperm(4)], torch.rand(1))
        elif how == "fixed":
            x = x + torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
        step(model, optimizer, x, y)


def test_the_same_noise_on_every_rank():
    run(perturbs, "one seed").blames("shared-randomness", "(4, 6)")


@pytest.mark.parametrize("how", ["own seed", "sliced", "mixup", "fixed", "dropout"])
def test_draws_that_may_be_equal(how):
    findings = run(perturbs, how).report.findings
    assert [(found.rule, found.severity) for found in findings] == [("shared-randomness", "info")] * (how == "dropout")


class Augmented(torch.utils.data.Dataset):
    def __init__(self, how):
        self.data, self.how = dataset(), how

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        if self.how == "seeded by sample":
            np.random.seed(index)
        if self.how == "no draws":
            return x, y
        draw = {"torch": lambda: torch.rand(()).item(), "random": random.random}.get(self.how, np.random.rand)
        return x + sum(draw() for _ in range(1 + index % 3)), y


def seed_worker(worker):
    np.random.seed(worker)  # culprit


def augments(rank, how):
    model = DDP(net())
    torch.manual_seed(rank if how in ("own seed", "worker_init_fn") else 0)
    options = {"worker_init_fn": seed_worker} if how == "worker_init_fn" else {}
    context = "forkserver" if how == "random" else "fork"
    train(batches(Augmented(how), 1, num_workers=1, multiprocessing_context=context, **options), model=model)


@pytest.mark.parametrize("generator", ["torch", "numpy", "random"])
def test_workers_with_the_same_stream_on_every_rank(generator):
    run(augments, generator).only("shared-randomness", f"RNG state of {generator},", "seed + rank")


def test_workers_that_are_seeded_without_the_rank():
    run(augments, "worker_init_fn").blames("shared-randomness", "worker_init_fn")


@pytest.mark.parametrize("how", ["own seed", "no draws", "seeded by sample"])
def test_workers_that_share_no_stream(how):
    assert run(augments, how).is_quiet()


class Centre(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        centred, own = x - self.mean, x.mean(0)
        if self.how == "reduced":
            dist.all_reduce(own)
        if self.how == "reduced on use":
            dist.all_reduce(total := self.mean.clone())
            centred = x - total
        if self.how == "rebound":
            self.mean = self.mean.lerp(own, 0.1)
        else:
            self.mean.lerp_(own, 0.1)  # culprit
        return x if self.how == "only logged" else centred


def centres(rank, how):
    centre = Centre(how)
    if how == "broadcast":
        train(batches(), model=DDP(nn.Sequential(centre, net())))
    else:
        train((centre(x), y) for x, y in batches())


def test_a_buffer_that_each_rank_updates_on_its_own():
    run(centres, "in place").blames("state-mismatch", "Centre.mean")
    run(centres, "rebound").only("state-mismatch")


@pytest.mark.parametrize("how", ["reduced", "reduced on use", "only logged", "broadcast"])
def test_buffers_that_are_equal_where_it_matters(how):
    assert run(centres, how).is_quiet()


def writes(rank, folder, how):
    (folder / "settings").write_text("the same")
    model = train(batches(epochs=1))
    if how == "checkpoint":
        torch.save(model.state_dict(), folder / "best.pt")  # culprit
    elif how == "results":
        with open(folder / "scores", "w") as file:  # culprit
            print(rank, file=file)
    elif how == "numbers":
        for epoch in range(2):
            torch.save({"best": epoch * rank}, folder / "best.pt")  # culprit
    else:
        for epoch in range(2):
            torch.save({"scale": 2.0**epoch}, folder / "scaler.pt")
        torch.save(model.state_dict(), folder / f"{rank}.pt")
        with open(folder / "log", "a") as log, open("/dev/null", "w") as nowhere:
            print(rank, file=log if rank else nowhere)


@pytest.mark.parametrize("how", ["checkpoint", "results", "numbers"])
def test_ranks_that_write_one_file(tmp_path, how):
    run(writes, tmp_path, how).blames("shared-file", "ranks 0 and 1")


def uses_a_scratch_file(rank, folder, is_removed):
    import fcntl

    train(batches(epochs=1))
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "scores").write_text(str(rank))
        if is_removed:
            (folder / "scores").unlink()


def test_a_scratch_file_that_is_removed_under_a_lock_is_no_fault(tmp_path):
    pytest.importorskip("fcntl")
    assert run(uses_a_scratch_file, tmp_path, True).is_quiet()
    run(uses_a_scratch_file, tmp_path, False).only("shared-file")


def test_own_files_logs_settings_and_equal_numbers_are_no_fault(tmp_path):
    (found,) = run(writes, tmp_path, "own").report.findings
    assert (found.severity, found.message) == ("info", "ranks 0 and 1 each write the file settings")
