"""Wrap a model and train as usual. The last batch of the epoch leaves one sample in a chunk, and dpaudit warns."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpaudit


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x).squeeze()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # `replicas` applies where the DataParallel has fewer than two GPUs.
    model = dpaudit.wrap(nn.DataParallel(Regressor().to(device)), replicas=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(TensorDataset(torch.randn(39, 4), torch.randn(39)), batch_size=16):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    print(dpaudit.get_report(model))
