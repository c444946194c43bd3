"""Small models, and helpers that the tests share."""

import importlib
import re
from pathlib import Path

import torch
from torch import nn

import dpaudit

CASE_NAMES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("[a-z]*.py"))


def load_case(name):
    return importlib.import_module(f"tests.dp.cases.{name}")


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


FAULTY_CASES = [name for name in CASE_NAMES if not name.startswith("ok_")]
VARIANTS = [(name, "faulty") for name in FAULTY_CASES] + [(name, "mended") for name in CASE_NAMES]


def pasted_fix(report, model):
    """The model inside the call that the report's help offers, or None."""
    calls = [call for finding in report.findings for call in re.findall(r"\w+\.DataParallel\(.*\)", finding.help)]
    return eval(calls[0], {"dpaudit": dpaudit, "nn": nn, "model": model}) if calls else None
