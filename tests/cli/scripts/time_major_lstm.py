"""An LSTM that is fed (steps, batch, features), and wrapped only where there are several GPUs."""

import sys

import torch
from torch import nn

MENDED = "--mended" in sys.argv


class LSTMClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 16, batch_first=MENDED)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        self.lstm.flatten_parameters()
        _, (h, _) = self.lstm(x)
        return self.head(h[-1])


if __name__ == "__main__":
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    model = LSTMClassifier()
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    model.to(device)
    for _ in range(3):
        sequences = torch.randn(6, 10, 2).to(device)
        output = model(sequences.transpose(0, 1) if MENDED else sequences)
    print("rows", len(output))
