"""A rank that puts tensors on another rank's GPU, and the correct jobs that look like it."""

import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dpaudit
from dpaudit.virtual.rank_gpus import gpu_name
from tests.distributed.jobs import DDP, net, run


def checkpoint_of_rank_zero(rank):
    if not rank:
        torch.save(net().cuda().state_dict(), file := io.BytesIO())
    dist.broadcast_object_list(data := [None if rank else file.getvalue()])
    return io.BytesIO(data[0])


def strays(rank, how):
    if how == "before set_device":
        torch.ones(2).cuda()  # culprit
    torch.cuda.set_device(rank)
    DDP(net().cuda())
    dist.all_reduce(torch.ones(1).cuda())
    if how == "load":
        torch.load(checkpoint_of_rank_zero(rank), weights_only=True)  # culprit
    elif how == "objects":
        dist.broadcast_object_list([torch.ones(2).cuda()], 0)  # culprit
    elif how == "fixed":
        torch.zeros(2, device="cuda:0")  # culprit
    elif how == "thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: torch.ones(2).to("cuda")).result()  # culprit
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "backend", "advice"),
    [
        ("load", "nccl", "map_location"),
        ("objects", "nccl", "call .cpu()"),
        ("before set_device", "nccl", "set_device"),
        ("thread", "nccl", "new thread"),
        ("fixed", "gloo", "no fixed GPU"),
    ],
)
def test_tensors_on_another_ranks_gpu_are_a_finding(how, backend, advice):
    outcome = run(strays, how, watch={"gpus": 2}, backend=backend)
    outcome.blames("wrong-gpu", "works on cuda:1 puts tensors on cuda:0, which is the GPU of rank 0", advice)
    assert outcome.loud[0].ranks == (1,)


def behaves(rank, how):
    if how == "one visible GPU":
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    home = {"two GPUs each, and a spare": 2 * rank, "one visible GPU": 0, "one GPU for all": 0}[how]
    torch.cuda.set_device(home)
    DDP(net().cuda())
    for location in ("cpu", "cuda", f"cuda:{home}", {"cuda:0": f"cuda:{home}"}, lambda storage, _: storage):
        torch.load(checkpoint_of_rank_zero(rank), location, weights_only=True)
    pickle.loads(pickle.dumps(torch.ones(2).cuda()))
    if how == "two GPUs each, and a spare":
        nn.Linear(2, 2).cuda(home + 1)(torch.ones(2).cuda(4).to(home + 1))
        torch.empty(0, device="cuda:0")
    dist.all_reduce(torch.ones(1).cuda())


@pytest.mark.parametrize(
    ("how", "backend"),
    [("two GPUs each, and a spare", "nccl"), ("one visible GPU", "nccl"), ("one GPU for all", "gloo")],
)
def test_correct_jobs_are_quiet(how, backend):
    assert run(behaves, how, watch={"gpus": 5}, backend=backend).is_quiet()


def test_the_shells_choice_of_a_real_gpu_merges_no_virtual_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    with dpaudit.watch(gpus=2):
        assert gpu_name(0) != gpu_name(1)


def test_one_process_may_use_every_gpu():
    with dpaudit.watch(gpus=2) as watcher:
        pickle.loads(pickle.dumps(nn.DataParallel(net().cuda())(torch.ones(4, 6)).to(1)))
    assert watcher.report.ok
