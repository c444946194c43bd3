"""Ways of writing a distributed script, one for each function. The first argument names it; ``bug`` breaks it."""

import argparse
import copy
import itertools
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

BUG = "bug" in sys.argv
torch.manual_seed(0)
X = torch.randn(80, 6)
Y = (X @ torch.randn(6, 3)).argmax(1)


def begin(*layers):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = DDP(nn.Sequential(*(layers or (nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)))))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), dist.get_rank(), dist.get_world_size()


def loader(start=0, end=32, size=4, **options):
    data = TensorDataset(X[start:end], Y[start:end])
    return DataLoader(data, size, sampler=DistributedSampler(data, shuffle=not start), **options)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gathered(tensor):
    pieces = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, tensor)
    return pieces


def adversarial():
    generator, generating, rank, _ = begin(nn.Linear(2, 6))
    critic, judging, *_ = begin(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1), nn.Flatten(0))
    torch.manual_seed(rank)
    for x, _ in loader():
        real, fake = torch.ones(4), generator(torch.randn(4, 2))
        scores = critic(x), critic(fake.detach())
        step(judging, F.binary_cross_entropy_with_logits(scores[0], real) + F.softplus(scores[1]).mean())
        step(generating, F.binary_cross_entropy_with_logits(critic(fake), real))


def metric_in_numpy():
    model, optimizer, rank, _ = begin()
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y))
    with torch.no_grad():
        scores = torch.cat([model(x).softmax(1) for x, _ in loader(40, 80)])
    scores = torch.cat(gathered(scores)) if BUG else torch.stack(gathered(scores), 1).flatten(0, 1)
    logging.basicConfig(level=logging.INFO)
    if rank == 0:
        logging.info("val f1 %.4f", np.mean(scores.numpy()[np.arange(40), Y[40:].numpy()]))  # metric_in_numpy


def averaged_statistics():
    model, optimizer, _, world = begin(nn.Linear(6, 8), norm := nn.BatchNorm1d(8), nn.Linear(8, 3))
    for x, y in loader(end=64, size=16):
        step(optimizer, F.cross_entropy(model(x), y))
    for statistic in (norm.running_mean, norm.running_var):
        dist.all_reduce(statistic)
        statistic /= 1 if BUG else world
    with torch.no_grad():
        total = sum(F.cross_entropy(model.eval()(x), y, reduction="sum") for x, y in loader(64, 80))
        dist.all_reduce(total)  # averaged_statistics
    print(f"val loss {total.item() / 16:.7f}")


def formatted_figure():
    model, optimizer, _, world = begin()
    torch.optim.SGD(nn.Linear(2, 2, device="meta").parameters(), 0.1).step()  # holds no values to compare
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y))
    with torch.no_grad():
        error = sum(F.cross_entropy(model(x), y, reduction="sum") for x, y in loader(40, 80))
        if not BUG:
            dist.all_reduce(error)
        error = error / (40 // world if BUG else 40)  # formatted_figure
    print(f"val loss {error:.4f}")


def pooled_training_loss():
    model, optimizer, _, world = begin()
    for x, y in loader():
        step(optimizer, loss := F.cross_entropy(model(x), y))
        dist.all_reduce(total := loss.detach())
        print(f"loss {total.item() / (1 if BUG else world):.5f}")  # pooled_training_loss


def divided_by_the_batch_size():
    model, optimizer, _, world = begin()
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y, reduction="sum") / 4 + model(x).square().mean())
    began, held = time.time(), loader(40, 80)
    with torch.no_grad():
        dist.all_reduce(right := sum((model(x).argmax(1) == y).sum() for x, y in held))
    print(f"accuracy {right.item() / (len(held) * 4 * world):.4f}; validation finished: {time.time() - began:.4f}s")


def few_digits():
    model, optimizer, _, _ = begin()
    train, held = loader(), loader(32, 80, size=1)
    for epoch in range(4):
        train.sampler.set_epoch(epoch)
        for x, y in train:
            step(optimizer, loss := F.cross_entropy(model(x), y))
        with torch.no_grad():
            dist.all_reduce(total := torch.tensor(sum(F.cross_entropy(model(x), y).item() for x, y in held)))
        print(f"loss {loss.item():.1f}, train loss {loss.item():.2f}, val loss {total.item() / 48:.2f}")


def plateau():
    model, optimizer, _, world = begin()
    scheduler, train, held = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0),
        loader(),
        loader(40, 78),
    )
    for epoch in range(3):
        train.sampler.set_epoch(epoch)
        for x, y in train:
            step(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            total = 0.0
            for at, (x, y) in enumerate(batch for batch in held):
                total += (loss := F.cross_entropy(model(x), y).item())
                print(f"batch {at}: {loss:.4f}")
        print(f"own error {total / len(held):.4f}")
        dist.all_reduce(mean := torch.tensor(total / len(held) / world))
        print(f"error {mean.item():.4f}")
        scheduler.step(mean)


def queue():
    model, optimizer, _, _ = begin()
    model.module.register_buffer("keys", torch.zeros(32, 3))
    for x, _ in loader():
        z = model(x)
        step(optimizer, (z @ model.module.keys.T).logsumexp(1).mean() + z.square().mean())
        keys = torch.cat([z.detach()] if BUG else gathered(z.detach()))
        model.module.keys = torch.cat([keys, model.module.keys[: -len(keys)]])  # queue


def padded_sequences():
    model, optimizer, rank, _ = begin(nn.Embedding(9, 4, padding_idx=0), nn.Dropout(0.3), nn.Linear(4, 3, bias=False))
    data = [(torch.randint(1, 9, (2 + at % 7,)), at % 3) for at in range(32)]
    torch.manual_seed(rank)

    def collate(samples):
        ids = nn.utils.rnn.pad_sequence([ids for ids, _ in samples], batch_first=True)
        return {"ids": ids * (torch.rand(ids.shape) > 0.2), "labels": torch.tensor([label for _, label in samples])}

    sampled = DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=collate)
    for batch in itertools.chain(sampled, DataLoader(data[rank :: dist.get_world_size()], 2, collate_fn=collate)):
        step(optimizer, F.cross_entropy(model(batch["ids"]).sum(1), batch["labels"]))


def stream():
    model, optimizer, rank, world = begin()

    class Stream(IterableDataset):
        def __iter__(self):
            return ((X[at], Y[at], f"sample {at}") for at in range(rank, 32, world))

    for x, y, names in DataLoader(Stream(), 4):
        assert len(names) == len(x)
        step(optimizer, F.cross_entropy(model(x), y))


def time_major():
    dist.init_process_group("gloo")
    model = DDP(nn.GRU(6, 6, 2, dropout=0.3))
    optimizer, state = torch.optim.Adam(model.parameters()), None
    torch.manual_seed(dist.get_rank())
    for text in X.view(20, 4, 6).chunk(dist.get_world_size(), 1)[dist.get_rank()].split(5):
        outputs, state = model(text[:-1], state)
        step(optimizer, (outputs - text[1:]).square().mean())
        state = state.detach()


def uneven_shards():
    model, optimizer, rank, world = begin()
    rows = torch.cat([torch.arange(8), torch.arange(8, 28)] if world == 1 else [torch.arange(28).split([8, 20])[rank]])
    with model.join(divide_by_initial_world_size=False):
        for x, y in DataLoader(TensorDataset(X[rows], Y[rows]), 4):
            step(optimizer, F.cross_entropy(model(x), y))


def shard_reader():
    model, optimizer, rank, world = begin()
    size = 8 // world
    starts = [
        shard + start
        for shard in (0, 24, 48) * 2
        for start in range(rank * size, 24 - (8 if BUG else size) + 1, 8)  # shard_reader
    ]
    for start in starts[:9]:
        step(optimizer, F.cross_entropy(model(X[start : start + size]), Y[start : start + size]))


def steps_by_rank():
    model, optimizer, rank, world = begin()
    for start in range(0, 64 // world**BUG, 8):
        step(optimizer, F.cross_entropy(model(X[start : start + 8][rank::world]), Y[start : start + 8][rank::world]))


def sharded_twice():
    model, optimizer, rank, world = begin()
    data = TensorDataset(X[rank::world], Y[rank::world]) if BUG else TensorDataset(X, Y)
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):  # sharded_twice
        step(optimizer, F.cross_entropy(model(x), y))


def resumed():
    model, optimizer, _, world = begin()
    for x, y in itertools.islice(loader(size=8 // world), 8 // (8 // world if BUG else 8), None):
        step(optimizer, F.cross_entropy(model(x), y))


def weights_of_classes():
    model, optimizer, rank, world = begin()
    counts = (Y[rank::world] if BUG else Y).bincount()
    criterion = nn.BCEWithLogitsLoss(pos_weight=counts.sum() / counts)  # weights_of_classes
    for x, y in loader():
        step(optimizer, criterion(model(x), F.one_hot(y, 3).float()))


def two_faults():
    """Each rank centres its own batch. With ``bug``, a sum is also divided by the count of all ranks."""
    model, optimizer, _, world = begin()
    scaler = torch.amp.GradScaler("cpu", 16.0**world)  # as after an overflow on one device only
    for x, y in loader():
        scores = model(x)
        scores = scores - 0.1 * scores.mean(0)  # centred
        dist.all_reduce(count := torch.tensor(float(len(x))))
        count = (count / (1 if BUG else world)).item()
        loss = F.cross_entropy(scores, y) + (scores - 1).abs().sum() / count  # counted
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def pooled_in_half_precision():
    """Rounding makes the losses differ, as it does in Barlow Twins."""
    model, optimizer, _, _ = begin()
    for x, _ in loader():
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(x)
            pooled = (scores.T @ scores).float()
        dist.all_reduce(pooled)  # pooled
        step(optimizer, pooled.square().mean())


def never_broadcast():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_world_size() + dist.get_rank() * BUG)
    model = nn.Linear(6, 12)  # never_broadcast
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loader():
        F.cross_entropy(model(x), y).div(dist.get_world_size()).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


def carried_centre():
    model, optimizer, _, _ = begin()
    centre = torch.zeros(3)
    for x, y in loader():
        step(optimizer, F.cross_entropy((scores := model(x)) - centre, y))
        centre = torch.cat([scores.detach()] if BUG else gathered(scores.detach())).mean(0)  # carried_centre


def noise_from_numpy():
    model, optimizer, rank, _ = begin()
    np.random.seed(0 if BUG else rank)  # noise_from_numpy
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x + torch.tensor(np.random.randn(*x.shape)).float()), y))


def epoch_figures():
    model, optimizer, _, world = begin()
    train, teacher = loader(), copy.deepcopy(model.module)
    for epoch in range(3):
        train.sampler.set_epoch(epoch)
        total = right = 0
        for x, y in train:
            step(optimizer, loss := F.cross_entropy(scores := model(x), y))
            total, right = total + loss.item() * len(x), right + (scores.argmax(1) == y).sum().item()
        with torch.no_grad():
            dist.all_reduce(held := sum((teacher(x).argmax(1) == y).sum() for x, y in loader(48, 80)))
        mean = total / (32 if BUG else 32 // world)
        print(f"mean {mean:.5f} acc {right / len(train.sampler):.4f} val acc {held.item() / 32:.4f}")  # epoch_figures


def chosen_by_name():
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).cuda()
    model = nn.DataParallel(net) if torch.cuda.device_count() > 1 else net
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for name, parameter in (model if BUG else net).named_parameters():
        parameter.requires_grad = not name.startswith("0.")  # chosen_by_name
    for x, y in DataLoader(TensorDataset(X.cuda(), Y.cuda()), 16):
        step(optimizer, F.cross_entropy(model(x), y))


def never_initialised():
    model, optimizer, _, _ = begin()
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x * torch.nan), y))


def fixed_view():
    model, optimizer, _, _ = begin()
    size = int(sys.argv[-1])
    for x, y in loader(size=size):
        step(optimizer, F.cross_entropy(model(x.view(size, 6)), y))


def batch_size_option():
    model, optimizer, _, _ = begin()
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=4)
    size = parser.parse_known_args()[0].batch_size
    for x, y in loader(size=size):
        step(optimizer, F.cross_entropy(model(x.view(size, 6)), y))


def resuming():
    model, optimizer, rank, _ = begin()
    first = torch.load("out/last.pt")["epoch"] if os.path.exists("out/last.pt") else 0
    for epoch in range(first, 3):
        train = loader()
        train.sampler.set_epoch(epoch)
        for x, y in train:
            step(optimizer, F.cross_entropy(model(x), y))
        if rank == 0:
            Path("out", f"epoch {epoch}").mkdir(parents=True)
            torch.save({"epoch": epoch + 1, "model": model.state_dict()}, "out/last.tmp")
            os.replace("out/last.tmp", "out/last.pt")
        dist.barrier()
        model.load_state_dict(torch.load("out/last.pt")["model"])
        dist.barrier()
    if rank == 0:
        import wandb

        wandb.init(mode="online")


def _worker(rank, world_size, options):
    dist.init_process_group("gloo", f"file://{options.store}", rank=rank, world_size=world_size)
    model = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    for x, y in loader():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if BUG else options.gpus  # spawned
        optimizer.step()


def spawned():
    options = argparse.Namespace(gpus=2, store=os.path.join(tempfile.gettempdir(), "store"))
    mp.start_processes(_worker, (2, options), nprocs=2, start_method="fork")


def _averaging_worker(rank, count, store, views):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    model = DDP(nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loader():
        loss = F.cross_entropy(model(x), y)
        loss.clone() / count  # as for a log
        step(optimizer, loss / count if BUG else (loss + loss) / 2)  # spawned_and_divided


def spawned_and_divided():
    store = os.path.join(tempfile.gettempdir(), "store")
    mp.start_processes(_averaging_worker, (2, store, 2), nprocs=2, start_method="fork")


def moved_after_the_optimizer():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    net = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    model = DDP(net.double())
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x.double()), y))


def figures_that_are_not_finite():
    model, optimizer, _, world = begin()
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y))
    with torch.no_grad():
        dist.all_reduce(total := sum(F.cross_entropy(model(x), y, reduction="sum") for x, y in loader(40, 80)))
    print(json.dumps({"rare_iou": np.nan, "best_val_loss": np.inf}))
    print(f"val loss {np.nan if BUG and world > 1 else total.item() / 40:.4f}")


def inverted_mask():
    model, optimizer, _, world = begin()
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y))
    with torch.no_grad():
        dist.all_reduce(wrong := sum((~model(x).argmax(1).eq(y)).sum() for x, y in loader(40, 80)))  # inverted_mask
    print(f"mistaken {wrong.item() / (40 // world if BUG else 40):.4f}")


def momentum_beside_a_scaled_rate():
    model, optimizer, _, world = begin()
    optimizer.param_groups[0].update(lr=0.1 * world, momentum=0.5 / world**BUG)
    for x, y in loader():
        step(optimizer, F.cross_entropy(model(x), y))


def one_slight_step():
    model, optimizer, _, _ = begin()
    x, y = next(iter(loader()))
    step(optimizer, F.cross_entropy((scores := model(x)) - 0.003 * scores.mean(0), y))


def functional_data_parallel():
    net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 3)).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in DataLoader(TensorDataset(X.cuda(), Y.cuda()), 16):
        step(optimizer, F.cross_entropy(nn.parallel.data_parallel(net, x, range(2)), y))


def fixed_device_ids():
    model = nn.DataParallel(nn.Linear(6, 3).to("cuda:1"), device_ids=[1, 0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(TensorDataset(X, Y), 16, shuffle=True):
        step(optimizer, F.cross_entropy(model(x), y.to("cuda:1")))


globals()[sys.argv[1]]()
