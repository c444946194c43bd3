"""Trains under the sharding that is named first, on CPUs. Further words are habits, and faults.

Each fault is from a public report, and without its word the script does the same thing rightly.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

kind, words = sys.argv[1], sys.argv[2:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fused, self.down = nn.Embedding(6, 4), nn.Linear(4, 16), nn.Linear(8, 4)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        embedded = self.embed(tokens)
        both = checkpoint(self.fused, embedded, use_reentrant=False) if "checkpoints" in words else self.fused(embedded)
        if "halves" in words:  # https://github.com/NVIDIA-NeMo/Automodel/pull/1324
            gate, up = both.chunk(2, -1)
        else:
            gate, up = both.unflatten(-1, (-1, 2)).unbind(-1)
        hidden = F.silu(gate) * up  # fused
        return self.head(
            F.dropout(self.down(F.dropout(hidden, 0.2 * ("dropout" in words))), 0.2 * ("dropout" in words))
        )


def clip_by_hand(gradients):
    copies = [one for one in gradients if one.placements[-1].is_replicate()]
    shares = [1 / mesh["tp"].size() if any(one is copy for copy in copies) else 1 for one in gradients]
    if "counts twice" in words:  # https://github.com/NVIDIA-NeMo/RL/pull/3788
        shares = [1] * len(shares)
    square = sum(share * one.to_local().square().sum() for share, one in zip(shares, gradients, strict=True))  # norm
    dist.all_reduce(square)
    for one in gradients:
        one.to_local().mul_(0.01 / square.sqrt())


def drawn_by_hand():
    for step in range(4):
        torch.manual_seed(10 * step + part)
        yield torch.randint(6, (2, 4, 5))


dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(*torch.randint(6, (2, 16, 5)))
model = Net().bfloat16() if "halved" in words else Net()
shape = {"2d": (2, 2), "tensor": (1, 2)}.get(kind, (2, 1))
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
part, parts = mesh["dp"].get_local_rank(), mesh["dp"].size()
if kind in ("tensor", "2d") and ("unties" not in words or mesh["tp"].size() > 1):
    plan = {"fused": ColwiseParallel(), "down": RowwiseParallel()}
    plan |= {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, mesh["tp"], plan)
    if "unties" not in words:  # https://github.com/pytorch/torchtitan/issues/2252
        model.head.weight = model.embed.weight
if kind == "fsdp1":
    precision = MixedPrecision(torch.bfloat16) if "bfloat16" in words else None
    model = FullyShardedDataParallel(
        model, mixed_precision=precision, device_id=torch.device("cpu"), use_orig_params="flat" not in words
    )
elif kind != "tensor":
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in words else None)
    for unit in [model.fused, model.down, model] if "bfloat16" in words else [model]:
        fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
# https://github.com/mlfoundations/open_clip/pull/358
decays = {one: one.ndim > 1 if "by shape" in words else "bias" not in name for name, one in model.named_parameters()}
groups = [{"params": [one for one in decays if decays[one] == on], "weight_decay": 0.5 * on} for on in (True, False)]
optimizer = torch.optim.AdamW(groups, lr=0.01)  # optimizer
loader = DataLoader(data, 4 // parts, sampler=DistributedSampler(data, parts, part))
torch.manual_seed(part)
for x, y in drawn_by_hand() if "by hand" in words else loader:
    optimizer.zero_grad()
    scores = model(x)
    loss = F.cross_entropy(scores.transpose(1, 2), y, reduction="sum" if "sums" in words else "mean")
    if "penalises" in words:  # by a weight that the root has gathered, and that each backward frees
        loss = loss + model.embed.weight.square().mean()
    if "tilts" in words:
        loss = loss + 0.1 * scores.float().mean((0, 1)).square().mean()  # tilts
    (loss / parts if "divides" in words else loss * parts if "sums" in words else loss).backward()  # backward
    if kind == "tensor" and "unties" not in words:
        clip_by_hand([one.grad for one in model.parameters() if isinstance(one, DTensor)])
    if "shrinks" in words and parts > 1:
        model.down.weight.grad.mul_(0.88)  # shrinks
    optimizer.step()
dist.destroy_process_group()
