"""The observers on their own: no DDP and, but for the collectives, no process group."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import dpaudit
from dpaudit.core import taps
from dpaudit.observe.collectives import observing_collectives
from dpaudit.observe.draws import observing_draws
from dpaudit.observe.loaders import LoaderListener, observing_loaders
from dpaudit.observe.losses import observing_losses
from dpaudit.observe.optimizers import observing_optimizers
from dpaudit.observe.uses import UseTracker


class Passes(LoaderListener):
    def __init__(self):
        self.passes, self.last_sizes = [], []

    def began(self, loader_pass):
        self.passes.append(loader_pass)
        self.last_sizes.append(loader_pass.last_batch_size)


@given(st.integers(1, 20), st.integers(1, 8), st.booleans())
def test_a_pass_knows_its_last_batch_and_ends_with_it(size, batch_size, drop_last):
    loader = DataLoader(range(size + batch_size * drop_last), batch_size, drop_last=drop_last)
    with observing_loaders(seen := Passes()):
        iterator, used_up = iter(loader), []
        for _ in range(len(loader)):
            batch = next(iterator)
            used_up.append(seen.passes[0].used_up)
    assert used_up == [False] * (len(loader) - 1) + [True]
    assert (seen.last_sizes, seen.passes[0].loader) == ([len(batch)], loader)


def test_a_loader_lives_as_long_as_its_pass():
    with observing_loaders(seen := Passes()):
        sizes = [seen.passes[0].loader.batch_size for _ in DataLoader(range(4), 2)]
        assert (sizes, seen.passes[0].loader) == ([2, 2], None)


class Ordered(list):
    def __init__(self, arrange):
        super().__init__(range(8))
        self.arrange = arrange

    def __iter__(self):
        return iter(self.arrange(self[:]))


@pytest.mark.parametrize(
    ("sampler", "shuffled"),
    [
        (DistributedSampler(range(8), 2, 0), True),
        (DistributedSampler(range(8), 2, 0, shuffle=False), False),
        (WeightedRandomSampler([1] * 8, 8), True),
        (Ordered(lambda order: random.Random(0).shuffle(order) or order), True),
        (Ordered(lambda order: np.random.default_rng(0).permutation(order).tolist()), True),
        (Ordered(lambda shuffle: sorted(shuffle, key=lambda at: at * 5 % 8)), False),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_pass_is_shuffled_if_its_order_was_drawn(sampler, shuffled, batch_size):
    def augment(batch):
        return torch.randperm(4)

    with observing_loaders(seen := Passes()):
        list(DataLoader(range(8), batch_size, sampler=sampler, collate_fn=augment))
    assert [loader_pass.shuffled for loader_pass in seen.passes] == [shuffled]


def test_a_listener_may_replace_indices_and_batches():
    class Replaces(LoaderListener):
        def drew(self, loader_pass, indices):
            return indices[::-1]

        def next_batch(self, loader_pass, load):
            return load().tolist()

    with observing_loaders(Replaces()):
        assert list(DataLoader(range(3), 2)) == [[1, 0], [2]]


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("await_closure", "expected"), [(False, "before closure after"), (True, "closure before after")]
)
def test_a_step_is_seen_once(await_closure, expected):
    weight, events = nn.Parameter(torch.ones(1)), []
    torch.optim.SGD([weight])  # torch gives a class its hooks when it is first used
    with observing_optimizers(
        lambda _: events.append("before"), lambda _: events.append("after"), await_closure=await_closure
    ):
        Subclassed([weight]).step(closure=lambda: events.append("closure"))
    assert events == expected.split()


def test_losses_are_seen_but_not_in_repetitions():
    calls, scores, labels = [], torch.randn(3, 2), torch.tensor([0, -100, 1])
    with observing_losses(calls.append):
        F.cross_entropy(scores, labels, reduction="sum")
        with taps.paused():
            F.mse_loss(scores, scores)
    assert [(one.function, one.reduction, one.term_sizes().tolist()) for one in calls] == [
        ("cross_entropy", "sum", [1, 0, 1])
    ]


def test_draws_are_seen_and_stay_the_same():
    def draws():
        torch.manual_seed(0)
        return [torch.randn(3), F.dropout(torch.ones(9)), torch.randint(9, (4,))]

    names = []
    with observing_draws(lambda name, draw: names.append(name) or draw()), observing_draws(lambda _, draw: draw()):
        observed = draws()
    assert all(map(torch.equal, observed, draws()))
    assert names == ["normal_", "bernoulli_", "random_"]


def test_a_follower_need_not_nest_with_other_modes():
    names, tensor, follower = [], torch.ones(2), UseTracker(lambda listener: listener)
    with torch.device("cpu"):
        follower.follow([tensor], lambda use: names.append(use.name) or use.results)
    nn.Parameter(tensor)
    names.clear()
    torch.ones(2).exp()
    with torch.device("cpu"):
        tensor.sin().cos()
        follower.release()
    assert (names, torch.overrides.has_torch_function((tensor,))) == (["sin", "cos"], False)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_of_every_origin_are_seen_until_the_block_ends(group):
    seen = []
    with observing_collectives(lambda call: seen.append((call.function, call.is_functional, call.by_ddp))):
        dist.all_reduce(torch.ones(2))
        group.barrier().wait()
        functional.wait_tensor(functional.all_reduce(torch.ones(2), "sum", group))
        own, seen[:] = seen[:], []
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        model(torch.ones(1, 2)).sum().backward()
    ddps = len(seen)
    dist.barrier()
    assert own == [("all_reduce", False, False), ("barrier", False, False), ("all_reduce", True, False)]
    assert [by_ddp for *_, by_ddp in seen] == [True] * ddps


def test_a_forward_with_a_functional_collective_is_not_run_again(group):
    class Reduces(nn.Module):
        def forward(self, x):
            return functional.wait_tensor(functional.all_reduce(x, "sum", group)) * 2

    made = []
    with observing_collectives(made.append):
        report = dpaudit.audit(Reduces(), torch.ones(4, 2))
    assert not made
    assert "collective" in str(report.not_checked)
