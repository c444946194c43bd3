"""Trains with shards that nothing declares, on CPUs. The words are habits, and faults.

With "tensor", pairs of ranks cut the layers in Megatron-LM's way. With "flat" or "interleaved", the optimizer has
shards of a flat copy of the weights, and steps once for each group, as in ZeRO. With "owners", it has whole parameters.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

words = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tp = min(world, 2) if "tensor" in words else 1
dp, (dp_rank, tp_rank) = world // tp, divmod(rank, tp)
tp_group = [dist.new_group(list(range(first, first + tp))) for first in range(0, world, tp)][dp_rank]
dp_group = [dist.new_group(list(range(first, world, tp))) for first in range(tp)][tp_rank]


def summed(tensor, group=tp_group):
    dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


class IntoRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


class OutOfRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return summed(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def part(shape, dim, blocks=1):
    if "own draws" in words or "one seed" in words:
        generator = torch.Generator().manual_seed(dim + tp_rank * 2 * ("own draws" in words))
        shape = [size // tp if axis == dim else size for axis, size in enumerate(shape)]
        return nn.Parameter(torch.randn(shape, generator=generator) / 3)  # draw
    whole = torch.randn(shape) / 3
    return nn.Parameter(torch.cat([block.chunk(tp, dim)[tp_rank] for block in whole.chunk(blocks, dim)], dim))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 5), nn.LayerNorm(5), nn.Linear(5, 7)
        self.fused, self.fused_bias = part((16, 5), 0, 2), nn.Parameter(torch.zeros(16 // tp))
        self.down, self.down_bias = part((5, 8), 1), nn.Parameter(torch.zeros(5))

    def forward(self, tokens):
        hidden = IntoRegion.apply(self.norm(self.embed(tokens)))
        gate, up = F.linear(hidden, self.fused, self.fused_bias).chunk(2, -1)
        partial = F.linear(F.silu(gate) * up, self.down)  # partial
        return self.head((partial if "unreduced" in words else OutOfRegion.apply(partial)) + self.down_bias)


def shards_of(tensors):
    """Return every data-parallel rank's shard of these tensors."""
    pieces = [tensor.detach().flatten() for tensor in tensors]
    pieces = pieces if "interleaved" in words else [torch.cat(pieces)]
    return torch.cat([F.pad(piece, (0, -len(piece) % dp)).view(dp, -1) for piece in pieces], 1)


def fill(weights, shard):
    dist.all_gather(shards := [torch.empty_like(shard) for _ in range(dp)], shard.detach(), dp_group)
    places = torch.arange(1, sum(weight.numel() for weight in weights) + 1).split([w.numel() for w in weights])
    flat = torch.empty(int(places[-1][-1]) + 1).index_put_((shards_of(places),), torch.stack(shards))
    for weight, place in zip(weights, places, strict=True):
        weight.data.copy_(flat[place].view_as(weight))


def step_on_shards():
    for group, weights, shard in zip(all_groups, by_decay, shards, strict=True):
        shard.grad = shards_of(summed(weight.grad, dp_group) / dp for weight in weights)[dp_rank].clone()
        if "clips its shard" in words:
            nn.utils.clip_grad_norm_(shard, 0.01)  # clip
        optimizer.param_groups = [group]
        optimizer.step()
    for weights, shard in zip(by_decay, shards, strict=True):
        fill(weights, shard)


torch.manual_seed(0)
data = TensorDataset(*torch.randint(7, (2, 16, 6)))
model = Net()
parameters = list(model.parameters())
if is_flat := "flat" in words or "interleaved" in words:
    by_decay = [[weight for weight in parameters if weight.ndim == ndim] for ndim in (2, 1)]
    shards = [shards_of(weights)[dp_rank].clone().requires_grad_() for weights in by_decay]
    optimizer = torch.optim.AdamW([{"params": shards[:1]}, {"params": shards[1:], "weight_decay": 0.0}], lr=0.01)
    all_groups = optimizer.param_groups
else:
    optimizer = torch.optim.AdamW(parameters[rank::world] if "owners" in words else parameters, lr=0.01)
sampler = None if "same batches" in words else DistributedSampler(data, dp, dp_rank)
for tokens, labels in DataLoader(data, 4 // dp, sampler=sampler):  # loader
    model.zero_grad()
    F.cross_entropy(model(tokens).transpose(1, 2), labels).backward()
    if is_flat:
        step_on_shards()
        continue
    for weight in parameters:
        weight.grad = summed(weight.grad, dp_group) / dp
    optimizer.step()
    for number, weight in enumerate(parameters if "owners" in words else ()):
        dist.broadcast(weight.data, number % world)
with torch.no_grad():
    print(f"validation loss {F.cross_entropy(model(data.tensors[0]).transpose(1, 2), data.tensors[1]):.5f}")
dist.destroy_process_group()
