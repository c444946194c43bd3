import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

stage = next((int(word[-1]) for word in sys.argv if word.startswith("zero")), None)  # of DeepSpeed
if zero := stage and DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2):
    zero.deepspeed_config["zero_optimization"] |= {"reduce_bucket_size": 512, "allgather_bucket_size": 512}
precision = "bf16" if "bfloat16" in sys.argv else "no"
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision=precision, deepspeed_plugin=zero)
torch.manual_seed(0)
x = torch.randn(75, 6)
y = (x @ torch.randn(6, 3)).argmax(1)
loader = DataLoader(TensorDataset(x[:48], y[:48]), 4, shuffle=True)
held = DataLoader(TensorDataset(x[48:], y[48:]), 4)
model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
steps = len(loader)
if zero:  # DeepSpeed needs them all in one call
    steps //= accelerator.num_processes if "bug" in sys.argv else 1
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    model, optimizer, loader, held, scheduler = accelerator.prepare(model, optimizer, loader, held, scheduler)
else:
    model, optimizer, loader, held = accelerator.prepare(model, optimizer, loader, held)
    if "bug" in sys.argv:
        steps = len(loader)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1.0, 0.1, steps))
for epoch in range(2):
    model.train()
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    model.eval()
    hits = []
    for inputs, labels in held:
        with torch.no_grad():
            hits.append(accelerator.gather_for_metrics(model(inputs).argmax(1) == labels))
    accelerator.print(f"epoch {epoch}: accuracy {torch.cat(hits).float().mean().item():.4f}")
