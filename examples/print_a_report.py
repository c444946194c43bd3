"""Audit one call and print the report. No GPU is needed."""

import torch
from torch import nn

import dpaudit


class Classifier(nn.Module):
    def __init__(self, batch_first: bool = False) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2, 10, batch_first=batch_first)
        self.head = nn.Linear(10, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(x)
        return self.head(last[0])


if __name__ == "__main__":
    steps, samples = 6, 10
    print(dpaudit.audit(Classifier(), torch.randn(steps, samples, 2), replicas=3))
    print("\nWith the batch first:\n")
    print(dpaudit.audit(Classifier(batch_first=True), torch.randn(samples, steps, 2), replicas=3))
