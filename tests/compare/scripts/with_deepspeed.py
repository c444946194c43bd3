"""Trains under the stage of DeepSpeed's ZeRO that is named first. Further words are habits, and faults."""

import sys
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

stage, words = int(sys.argv[1]), sys.argv[2:]
CHECKPOINTING = {
    "checkpoints": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoints": partial(checkpoint, use_reentrant=True),
    "DeepSpeed's checkpoints": deepspeed.checkpointing.checkpoint,
}
call = next((CHECKPOINTING[word] for word in words if word in CHECKPOINTING), lambda block, hidden: block(hidden))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 5), nn.LayerNorm(5)
        self.up, self.down, self.head = nn.Linear(5, 9), nn.Linear(9, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        for bias in (self.up.bias, self.down.bias):
            nn.init.zeros_(bias)

    def block(self, hidden):
        return self.down(F.dropout(self.up(hidden).tanh(), 0.1, self.training))

    def forward(self, tokens, labels):
        hidden = self.norm(self.embed(tokens))
        if "centres" in words:
            hidden = hidden - hidden.mean(0)  # centre
        logits = self.head(call(self.block, hidden))
        return F.cross_entropy(logits.float().transpose(1, 2), labels)


accumulation = 2 if "accumulates" in words else 1
config = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 4 // accumulation,
    "gradient_accumulation_steps": accumulation,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 3}},
    "bf16": {"enabled": "bf16" in words},
    "fp16": {"enabled": "fp16" in words, "initial_scale_power": 17, "hysteresis": 1},
    "zero_optimization": {
        "stage": stage,
        "reduce_bucket_size": 64,
        "allgather_bucket_size": 64,
        "stage3_param_persistence_threshold": 8,
        "stage3_max_reuse_distance": 0 if "releases" in words else 10**9,
        "offload_param": {"device": "cpu" if "offloads weights" in words else "none"},
        "round_robin_gradients": "round robin" in words,
        "offload_optimizer": {"device": "cpu" if "offloads" in words else "none"},
    },
}
deepspeed.init_distributed()
torch.manual_seed(0)
data = TensorDataset(*torch.randint(7, (2, 32, 6)))
model = Net()
model.down.weight.requires_grad_("freezes" not in words)
groups = [
    {"params": [weight for weight in model.parameters() if (weight.ndim > 1) == decays], "weight_decay": 0.1 * decays}
    for decays in (True, False)
]
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
sampler = None if "same batches" in words else DistributedSampler(data)
for tokens, labels in DataLoader(data, 4 // accumulation, sampler=sampler):  # loader
    loss = engine(tokens.to(engine.device), labels.to(engine.device))
    engine.backward(loss / dist.get_world_size() if "divides" in words else loss)  # backward
    engine.step()
engine.eval()
with torch.no_grad():
    print(f"validation loss {engine(*(part.to(engine.device) for part in data.tensors)).item():.5f}")
engine.save_checkpoint("checkpoints")
