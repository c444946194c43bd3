"""An image classifier with mixed precision, a scheduler, checkpoints and resuming."""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint", default="last.pt")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--device-ids", type=int, nargs="+")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.manual_seed_all(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    labels = torch.arange(48) % 4
    images = torch.randn(48, 3, 8, 8) + labels.view(-1, 1, 1, 1)
    loader = DataLoader(TensorDataset(images, labels), batch_size=16, num_workers=2, pin_memory=True)

    layers = [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]
    model = nn.DataParallel(nn.Sequential(*layers), args.device_ids).cuda().to(memory_format=torch.channels_last)
    criterion = nn.CrossEntropyLoss().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024, enabled=not args.float32)
    parts = {"model": model.module, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

    first = 0
    if os.path.exists(args.checkpoint):
        checkpoint = torch.load(args.checkpoint, map_location="cuda:0", weights_only=True)
        first = checkpoint["epoch"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    for epoch in range(first, args.epochs):
        model.train()
        for batch, target in loader:
            batch, target = batch.cuda(non_blocking=True), target.cuda(non_blocking=True)
            optimizer.zero_grad(set_to_none=True)
            with torch.autocast("cuda", enabled=not args.float32):
                loss = criterion(model(batch), target)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            print(f"loss {loss:.6f}")
        scheduler.step()
        model.eval()
        with torch.no_grad():
            correct = (model(images.cuda()).argmax(1).cpu() == labels).sum().item()
        print(f"epoch {epoch}: {correct} right, {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")
        torch.save({"epoch": epoch + 1, **{name: part.state_dict() for name, part in parts.items()}}, args.checkpoint)


if __name__ == "__main__":
    main()
