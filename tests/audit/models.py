"""Small models, and helpers that the tests share."""

import importlib
from pathlib import Path

import torch
from torch import nn

CASE_NAMES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))


def load_case(name):
    return importlib.import_module(f"tests.audit.cases.{name}")


def build_case(name, variant):
    torch.manual_seed(0)
    return getattr(load_case(name), variant)()


def Net(forward, buffers=(), **attributes):
    """A module with this forward and these attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        if name in buffers:
            model.register_buffer(name, value)
        else:
            setattr(model, name, value)
    return model


def loud(report):
    return [finding.rule for finding in report.findings if finding.severity != "info"]


class Classifier(nn.Module):
    def __init__(self, batch_first=False, dropout=0.0):
        super().__init__()
        self.lstm = nn.LSTM(2, 10, batch_first=batch_first)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(10, 10)

    def forward(self, x):
        _, (last, _) = self.lstm(x)
        return self.head(self.drop(last[0]))
