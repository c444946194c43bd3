"""Correct ways of making batches, one for each function. The first argument names it; ``bug`` doubles the loss."""

import gc
import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
ROWS = torch.randn(24, 6)


def train(batches, objective):
    model = DDP(nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    random.seed(RANK), torch.manual_seed(RANK)
    for batch in batches:
        optimizer.zero_grad()
        (objective(model, batch) * WORLD ** ("bug" in sys.argv)).backward()  # bug
        optimizer.step()
    return model


def scene(index):
    image = ROWS[index] * random.uniform(0.8, 1.2)
    return {"image": image, "boxes": image.view(3, 2)[: random.randint(1, 3)]}


class Scenes:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return scene(index)


def one_table(samples):
    boxes = [F.pad(sample.pop("boxes"), (1, 0), value=place) for place, sample in enumerate(samples)]
    return torch.stack([sample["image"] for sample in samples]), torch.cat(boxes)


def box_loss(model, batch):
    images, table = batch
    return (model(images)[table[:, 0].long()] - table[:, 1:]).square().sum() / len(images)


def sharded(data, **options):
    return DataLoader(data, 8 // WORLD, sampler=DistributedSampler(data), **options)


def unmasked_padding():
    rows = [row.expand(1 + place, 6) for place, row in enumerate(ROWS)]
    batches = sharded(rows, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True))
    train(batches, lambda model, batch: model(batch.mean(1)).square().mean())


def skipped_steps():
    model = DDP(nn.Linear(6, 2))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(sharded(ROWS.repeat(2, 1))):
        optimizer.zero_grad()
        scores = model(batch)
        pooled = scores.T @ scores
        dist.all_reduce(pooled)  # skipped_steps
        scaler.scale(pooled.square().mean() * (1e35 if index < 2 else 0.1)).backward()
        scaler.step(optimizer)
        scaler.update()


def numbered_boxes():
    train(sharded(Scenes(), collate_fn=one_table, num_workers=1, multiprocessing_context="fork"), box_loss)


def numbered_boxes_from_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(scene, range(RANK, len(ROWS), WORLD))

    train(DataLoader(Stream(), 8 // WORLD, collate_fn=one_table), box_loss)


def list_of_targets():
    def objective(model, samples):
        guesses = model(torch.stack([sample["image"] for sample in samples]))
        return F.mse_loss(guesses, torch.stack([sample["boxes"].mean(0) for sample in samples]))

    train(sharded(Scenes(), collate_fn=list), objective)


def whole_batches():
    data = TensorDataset(ROWS, ROWS[:, :2].sin())
    loader = DataLoader(data, None, sampler=BatchSampler(DistributedSampler(data), 8 // WORLD, False))
    train(loader, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))


def side_loaders():
    """All ranks add the same noise to their samples, and score them against the same bank."""
    noise = iter(DataLoader(ROWS.cos().repeat(2, 1), 8 // WORLD))
    bank = DataLoader(ROWS[:5].sin(), 5)

    def objective(model, batch):
        return (model(batch + next(noise)) @ model(next(iter(bank))).T).logsumexp(1).mean()

    train(sharded(ROWS), objective)


def restarted():
    """The first job's loader and model are garbage, which only one run collects."""
    gc.disable()
    data = TensorDataset(ROWS)
    for _ in range(2):
        garbage = [sharded(data), nn.Linear(6, 2)]
        garbage.append(garbage)
        loader = garbage[0]
        del garbage
        if WORLD == 1:
            gc.collect()
        train(loader, lambda model, batch: model(batch[0]).square().mean())
        del loader
        if WORLD == 1:
            gc.collect()


def traced_afterwards():
    model = train(sharded(TensorDataset(ROWS)), lambda model, batch: model(batch[0]).square().mean())
    torch.jit.trace(model.module.eval(), ROWS[:1])


globals()[sys.argv[1]]()
