import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self, batch_first=False):
        super().__init__()
        self.rnn = nn.LSTM(2, 10, batch_first=batch_first)

    def forward(self, x):
        _, (last, _) = self.rnn(x)
        return last[0]


def batch():
    return torch.randn(6, 10, 2, device="cuda" if torch.cuda.is_available() else "cpu")


def call_a_faulty_model():
    x = batch()
    return nn.DataParallel(Classifier()).to(x.device)(x)
