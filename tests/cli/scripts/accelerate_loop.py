"""A loop written with accelerate. With --faulty, only the main process gathers the predictions."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(size, **options):
    return DataLoader(TensorDataset(torch.randn(size, 6), torch.randint(3, (size,))), 4, **options)


accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
set_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
model, optimizer, training, held_out = accelerator.prepare(model, optimizer, loader(32, shuffle=True), loader(13))
for _ in range(2):
    for x, y in training:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

model.eval()
logits = []
with torch.no_grad():
    for x, _ in held_out:
        if accelerator.is_main_process or "--faulty" not in sys.argv:
            logits.append(accelerator.gather_for_metrics(model(x)))  # culprit
accelerator.wait_for_everyone()
accelerator.print(accelerator.state.backend, tuple(torch.cat(logits).shape), logits[0].device)
accelerator.end_training()
