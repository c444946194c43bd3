"""The rules of ``dpaudit/fit/cuda/`` against what a GPU allocated. ``scripts/memory_table/`` makes the tables."""

import csv
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dpaudit.core.torch_private.operators import named_arguments, op_name
from dpaudit.core.trees import tensors_in
from dpaudit.fit.cuda import convolutions, recurrent, temporaries
from scripts.memory_table import samples

MIB = 2**20


def table(name):
    with Path(__file__).with_name("measured").joinpath(f"{name}.csv").open() as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def share(flags):
    return statistics.fmean(flags)


def test_the_reserve_and_workspaces_of_recurrent_layers():
    errors = defaultdict(list)
    for row in table("recurrent"):
        numbers = [int(row[name]) for name in ("steps", "batch", "inputs", "hidden", "layers", "directions")]
        has_dropout = float(row["dropout"]) > 0 and int(row["layers"]) > 1
        sizes = recurrent.Sizes(recurrent.CELLS[row["mode"]], *numbers, getattr(torch, row["dtype"]), has_dropout)
        forecasts = {
            "reserve": sizes.reserve(),
            "forward": sizes.workspace(True),
            "backward": sizes.workspace(True, in_backward=True),
            "evaluation": sizes.workspace(False),
        }
        for name, size in forecasts.items():
            errors[name].append(max(abs(size - 1024 * int(row[f"{name}_kib"])) - 2048, 0) / size)
    assert max(errors.pop("reserve")) < 0.001
    for name, values in errors.items():
        assert statistics.median(values) < 0.005 and max(values) < 0.07, name


def test_workspaces_of_convolutions_that_were_held_out():
    """Errors are in units of the convolution's three tensors, which are in memory beside the workspace."""
    errors, excesses = [], []
    for convolution, measured in map(convolutions.Measurement.of, table("convolutions")):
        for call, truth in enumerate(measured):
            likeliest, most = convolutions.workspace(convolution, call)
            errors.append(abs(likeliest - truth) / sum(convolution.tensors()))
            excesses.append((truth - most) / sum(convolution.tensors()))
    assert statistics.median(errors) < 0.005 and share(error < 0.05 for error in errors) > 0.8
    assert share(excess < 0.1 for excess in excesses) > 0.96


def test_a_transposed_convolution_is_the_backward_of_a_plain_one():
    small, large, weight = (
        torch.empty(shape, device="meta") for shape in [(8, 64, 8, 32, 32), (8, 3, 16, 64, 64), (64, 3, 2, 2, 2)]
    )
    common = {"weight": weight, "stride": [2], "groups": 1}
    forward = {**common, "input": small, "transposed": True}
    backward = {**common, "input": large, "transposed": False, "grad_output": small, "output_mask": [True, False, True]}
    expected = convolutions.Convolution(3, 4, 0, 8, 3, 64, 1, 16 * 64 * 64, 8 * 32 * 32, 8, 8)
    assert expected.tensors() == (large.nbytes, weight.nbytes, small.nbytes)
    assert (
        list(convolutions.workspaces(forward, [large]))
        == list(convolutions.workspaces(backward, []))
        == [convolutions.workspace(expected, convolutions.FOR_INPUT)]
    )


class Temporaries(TorchDispatchMode):
    """The most bytes that the rules give each operator that they claim to know."""

    def __init__(self):
        super().__init__()
        self.most = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name, operands = op_name(op).strip("_"), tensors_in(args)
        if temporaries.is_known(name) and operands:
            arguments = named_arguments(op, args, kwargs or {})
            size = sum(temporaries.sizes(name, arguments, operands, tensors_in([result])))
            self.most[name] = max(self.most.get(name, 0), size)
        elif temporaries.has_none(name):
            self.most[name] = 0
        return result


@pytest.mark.filterwarnings("ignore")
def test_temporaries_of_kernels(monkeypatch):
    measured = {(row["sample"], row["operator"]): 1024 * int(row["kib"]) for row in table("temporaries")}
    monkeypatch.setattr(samples, "DEVICE", "meta")
    wrong, compared = defaultdict(list), 0
    for sample, call in samples.kernel_samples():
        # On the meta device these have other parts than on CUDA, and their workspaces are tested above.
        if any(word in sample for word in ("attention", "Cell", "rms_norm", "Conv", "cumprod", "ctc_loss")):
            continue
        with Temporaries() as rules, suppress(RuntimeError, NotImplementedError):  # some shapes need values
            call()
        for name, size in rules.most.items():
            truth, compared = measured.get((sample, name), 0), compared + 1
            if abs(size - truth) > 2 * MIB + truth / 10:
                wrong[name].append((sample, size // MIB, truth // MIB))
    assert compared > 2500 and sum(map(len, wrong.values())) < 0.01 * compared, wrong


@pytest.mark.parametrize(
    "sizes, options, reserve, workspace",
    [
        ((300, 256, 256, 512, 2, 2), {"packed_tokens": 39555}, 1782190336, 1060184320),
        ((200, 128, 256, 1024, 2, 1), {"projection": 256}, 1415577856, 621282560),
    ],
)
def test_a_packed_and_a_projected_lstm_as_an_h200_had_them(sizes, options, reserve, workspace):
    call = recurrent.Sizes(recurrent.CELLS["LSTM"], *sizes, torch.float32, False, **options)
    assert (call.reserve(), call.workspace(True)) == pytest.approx((reserve, workspace), rel=0.02)
