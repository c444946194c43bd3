"""The rules and digests on random cases, against torch's own sampler and plain sets."""

import json
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from dpaudit.core.tolerances import RANK_WEIGHT_TOLERANCE
from dpaudit.distributed import weight_log
from dpaudit.distributed.evidence import Aggregation, Collective, CollectiveLog, Group, Model, Operation, Rank
from dpaudit.distributed.loader_log import PassListener, PassLogs
from dpaudit.distributed.pass_log import MAX_INDICES
from dpaudit.distributed.rules import judge
from dpaudit.observe import digests
from dpaudit.observe.loaders import observing_loaders
from dpaudit.report.json_format import decode


def read(data, sampler, batch_size):
    passes = PassLogs(lambda listener: listener)
    with observing_loaders(PassListener(passes, lambda listener: listener)):
        list(DataLoader(data, sampler=BatchSampler(sampler, batch_size, False), batch_size=None))
    passes.release()
    return passes.evidence()[0]


def job_of(passes, **changes):
    model = Model("Net", tuple(range(len(passes))))
    return {
        rank: Rank(rank, len(passes), "finished", passes=(replace(seen, **changes),), models=(model,))
        for rank, seen in enumerate(passes)
    }


def rules(job):
    return [finding.rule for finding in judge(job).findings]


sizes = st.integers(8, 60) | st.integers(4 * MAX_INDICES, 5 * MAX_INDICES)


@given(sizes, st.integers(2, 5), st.integers(1, 9), st.booleans(), st.booleans())
def test_torchs_sampler_never_duplicates_and_pads_when_it_must(size, world, batches, shuffle, drop_last):
    data = TensorDataset(torch.randn(size, 2))
    samplers = [DistributedSampler(data, world, rank, shuffle, drop_last=drop_last) for rank in range(world)]
    passes = [read(data, sampler, size // batches + 1) for sampler in samplers]
    assert rules(job_of(passes, trained=True, fed=("Net",))) == []
    extra = sum(map(len, samplers)) - size
    expected = ["padded-eval"] * (extra > 0) + ["missing-data"] * (extra < 0)
    assert rules(job_of(passes, aggregation=Aggregation("all_reduce", None, None, False))) == expected


@given(st.integers(4, 20), st.lists(st.integers(0, 2), min_size=2, max_size=4))
def test_duplicates_are_found_exactly_when_the_shards_intersect(share, seeds):
    data = TensorDataset(torch.randn(share * len(seeds), 2))
    samplers = [DistributedSampler(data, len(seeds), rank, seed=seed) for rank, seed in enumerate(seeds)]
    intersect = len({index for sampler in samplers for index in sampler}) < len(data)
    job = job_of([read(data, sampler, 3) for sampler in samplers], trained=True, fed=("Net",))
    assert rules(job) == ["duplicate-data"] * intersect
    assert decode(Rank, json.loads(json.dumps(job[0], default=vars)), "rank") == job[0]


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=2, max_size=4), st.booleans())
def test_collectives_disagree_exactly_when_the_sequences_do(sequences, finished):
    ranks = tuple(range(len(sequences)))

    def log(names):
        return CollectiveLog(
            Group("0", ranks),
            len(names),
            tuple(Collective(at, Operation("call", n, "", n, ())) for at, n in enumerate(names)),
        )

    status = "finished" if finished else "running"
    job = {rank: Rank(rank, len(ranks), status, logs=(log(sequences[rank]),)) for rank in ranks}
    longest = max(sequences, key=len)
    agree = all(names == (longest if finished else longest[: len(names)]) for names in sequences)
    assert rules(job) == ([] if agree else ["collective-mismatch"])


@given(
    st.lists(st.integers(1, 70), max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64]),
    st.integers(0, 10**6),
)
def test_a_sketch_ignores_layout_and_sees_one_changed_value(shape, dtype, at):
    tensor = torch.randn(shape, dtype=dtype)
    changed = tensor.clone()
    changed.view(-1)[at % tensor.numel()] += 8
    relaid = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    (sketch, norm), same, (other_sketch, other_norm) = digests.sketches([tensor, relaid, changed])
    assert same == (sketch, norm)
    assert max(abs(other_sketch - sketch), abs(other_norm - norm)) > RANK_WEIGHT_TOLERANCE * norm


@given(st.integers(1, 6), st.lists(st.integers(1, 4), max_size=2), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_rows_digest_does_not_depend_on_its_batch(rows, shape, dtype):
    batch, names = torch.randn(rows, *shape).to(dtype), [f"file{at}" for at in range(rows)]
    together = digests.row_digests([batch, names], rows)
    assert together == [digests.row_digests([batch[at : at + 1], [names[at]]], 1)[0] for at in range(rows)]
    assert len(set(together)) == rows


@given(st.integers(0, 10**7))
def test_steps_are_looked_at_with_bounded_gaps(step):
    due = weight_log.next_due(step)
    assert step < due <= step + weight_log.LONGEST_GAP
    assert [at for at in range(step + 1, due + 1) if weight_log.is_due(at)] == [due]
