"""Drift that begins after the last inspected step, in jobs without epochs."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from dpaudit.distributed import weight_log
from tests.distributed.jobs import net, run, sgd, step

STEPS, LATE = 30, 26


def late(rank, model, optimizer):
    """Yield True before the steps in which this rank is to depart from the other."""
    generator = torch.Generator().manual_seed(rank)
    for number in range(STEPS):
        yield rank == 1 and number >= LATE
        step(model, optimizer, torch.randn(4, 6, generator=generator), torch.randint(3, (4,), generator=generator))


def named(name, layers=1):
    return type(name, (nn.Sequential,), {})(*net(*(nn.Linear(8, 8) for _ in range(layers))))


def wrapped(name, layers=1):
    return DDP(named(name, layers))


def load_averaged_weights(model):
    for weight in model.parameters():
        weight.data.mul_(0.9)


def drifts(rank):
    model = wrapped("Rate")
    for departs in late(rank, model, optimizer := sgd(model)):
        optimizer.param_groups[0]["lr"] = 0.2 if departs else 0.1
    if rank == 0:
        load_averaged_weights(model)

    model = wrapped("Bias")
    for departs in late(rank, model, sgd(model)):
        with torch.no_grad():
            model.module[1].bias += 0.01 * departs

    model = wrapped("Steps")
    for departs in late(rank, model, optimizer := sgd(model)):
        if departs:
            optimizer.step = lambda: None

    model, scale = wrapped("Beside"), nn.Parameter(torch.ones(()))
    for departs in late(rank, model, torch.optim.SGD([*model.parameters(), scale], 0.1)):
        scale.data += 0.01 * departs

    model = wrapped("Deep", layers=12)
    for departs in late(rank, model, sgd(model)):
        model.module[7].bias.data += 0.01 * departs

    (model := named("Thaw"))[1].requires_grad_(False)
    generator, optimizer = torch.Generator().manual_seed(rank), sgd(model := DDP(model))
    for number in range(STEPS):
        model.module[1].bias.requires_grad_(number >= STEPS - 1)
        step(model, optimizer, torch.randn(4, 6, generator=generator), torch.randint(3, (4,), generator=generator))


def test_a_drift_in_the_last_steps_is_found():
    assert weight_log.next_due(LATE - 1) > STEPS
    outcome = run(drifts)
    assert not outcome.errors and [finding.rule for finding in outcome.loud] == ["rank-drift"] * 6, str(outcome.report)
    notes = {finding.model: " ".join(finding.notes) for finding in outcome.loud}
    rate, bias, steps, deep, unfrozen = map(notes.pop, ["Rate", "Bias", "Steps", "Deep", "Thaw"])
    (beside,) = notes.values()
    assert "equal after 23 optimizer steps" in rate and "first seen after 29" in rate
    assert "in 1.bias" in bias and "in 7.bias" in deep
    assert "1.bias became trainable" in unfrozen
    assert "the number of optimizer steps" in steps
    assert "in no DDP or FSDP model" in beside


def parts_after_training(rank):
    def prune(model):
        with torch.no_grad():
            model.module[1].bias[0] = 0

    def quantize(model):
        model.module[1].weight.data[1:] = (model.module[1].weight.data[1:] * 16).round() / 16

    def prune_through_data(model):
        model.module[1].bias.data[0] = 0

    def replace_a_layer(model):
        model.module[1] = nn.Linear(8, 8)

    def load_the_best(model):
        model.module.load_state_dict(net(nn.Linear(8, 8)).state_dict())

    changes = load_averaged_weights, prune, replace_a_layer, load_the_best, lambda model: model.module[1].half()
    changes += quantize, prune_through_data
    models = [wrapped("Net") for _ in changes]
    for model, change in zip(models, changes, strict=True):
        list(late(rank, model, sgd(model)))
        if rank == 0:
            change(model)
    return [model.module.state_dict() for model in models]


def test_ranks_may_part_after_training():
    outcome = run(parts_after_training)
    assert outcome.is_quiet() and outcome.report.ok, outcome.report
    (info,) = [finding for finding in outcome.report.findings if finding.rule == "rank-drift"]
    assert "differ as the job ends" in info.notes[0] and "in 1.bias" in info.notes[1]
