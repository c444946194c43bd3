"""Each call's chunks can be logged, as a line and as fields of the log record."""

import contextlib
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dpaudit
from tests.dp.models import Classifier


class Tagger(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        logits = super().forward(x)
        return {"logits": logits, "tokens": logits.flatten(0, 1), "loss": logits.mean()}


@contextlib.contextmanager
def handled():
    """Yield the list of the call records that a user's handler gets."""
    records, handler, logger = [], logging.Handler(), logging.getLogger("dpaudit")
    handler.emit = lambda record: hasattr(record, "call_number") and records.append(record)
    logger.addHandler(handler)
    try:
        yield records
    finally:
        logger.removeHandler(handler)


def printed(capsys, sizes, **options):
    model = dpaudit.wrap(nn.Linear(5, 3), replicas=4, **options)
    for size in sizes:
        model(torch.randn(size, 5))
    dpaudit.unwrap(model)
    return capsys.readouterr().err.splitlines()


def test_a_line_is_printed_without_any_logging_setup(capsys):
    assert printed(capsys, [8, 8, 7], log="new") == [
        "dpaudit: Linear call 1 on 4 emulated replicas: args[0] (8, 5) -> 4 x (2, 5), batch axis 0; "
        "output 4 x (2, 3) -> (8, 3)",
        "dpaudit: Linear call 3 on 4 emulated replicas: args[0] (7, 5) -> 3 x (2, 5), (1, 5), batch axis 0; "
        "output 3 x (2, 3), (1, 3) -> (7, 3)",
    ]


@pytest.mark.parametrize("log, lines", [(None, 0), (False, 0), ("new", 2), ("all", 4), (True, 4)])
def test_which_calls_are_printed(log, lines, capsys):
    assert len(printed(capsys, [8, 8, 12, 8], log=log)) == lines


def test_a_handler_that_prints_does_not_double_the_line(capsys):
    logging.getLogger().addHandler(handler := logging.StreamHandler())
    try:
        assert len(printed(capsys, [8, 8], log="all")) == 2
    finally:
        logging.getLogger().removeHandler(handler)


def test_without_a_comparison_the_axis_is_a_guess(capsys):
    assert printed(capsys, [8], log="all", deep=False)[0].endswith("axis 0 (guessed); output (8, 3) on one device")


def test_watch_logs_too(capsys):
    with dpaudit.watch(gpus=2, log="all"):
        nn.DataParallel(nn.Linear(5, 3).cuda())(torch.randn(4, 5))
    assert "Linear call 1 on 2 virtual GPUs: args[0] (4, 5) -> 2 x (2, 5), batch axis 0" in capsys.readouterr().err


def test_a_wrong_value_is_refused():
    with pytest.raises(ValueError, match=r"log must be 'new'.* not 'every'"):
        dpaudit.wrap(nn.Linear(2, 2), log="every")


def test_the_record_has_the_fields_and_a_call_that_raises_is_logged():
    with dpaudit.watch(gpus=3, on_finding="record"), handled() as records:
        net = dpaudit.wrap(nn.DataParallel(Classifier().cuda()), log="all", on_finding="record")
        net(torch.randn(6, 10, 2))
        with pytest.raises(RuntimeError):
            net(torch.randn(6, 10, 5))
        dpaudit.unwrap(net)
    good, bad = records
    assert (good.call_number, good.model, good.runner, good.replicas, good.dim) == (1, "Classifier", "virtual", 3, 0)
    assert (good.inputs[0].chunks, good.inputs[0].batch_dim) == (((2, 10, 2),) * 3, 1)
    assert (good.outputs[0].chunks, good.outputs[0].shape, good.error) == (((10, 10),) * 3, (30, 10), None)
    assert bad.inputs[0].chunks == ((2, 10, 5),) * 3 and "; raised RuntimeError" in bad.getMessage()


@settings(max_examples=5)
@given(st.integers(2, 4), st.lists(st.tuples(st.integers(4, 12), st.integers(1, 5)), min_size=2, max_size=3))
def test_one_device_logs_the_shapes_that_replicas_have(replicas, shapes):
    def logged(model, device):
        with handled() as records:
            dpaudit.wrap(model, replicas=replicas, log="all", on_finding="record")
            for samples, steps in shapes:
                for length in (steps, steps + 5):
                    model(torch.randn(samples, length, 3, device=device))
            dpaudit.unwrap(model)
        return [[(item.path, item.shape, item.chunks) for item in (*call.inputs, *call.outputs)] for call in records]

    with dpaudit.watch(gpus=replicas, on_finding="record"):
        expected = logged(nn.DataParallel(Tagger().cuda()), "cuda")
    assert logged(Tagger(), "cpu") == expected and len(expected) == 2 * len(shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("is_parallel", [True, False])
def test_logging_does_not_synchronise(is_parallel):
    model = nn.DataParallel(Tagger().cuda(), [0, 0]) if is_parallel else Tagger().cuda()
    dpaudit.wrap(model, replicas=2, log="all", on_finding="record", ignore="scalar-gather")
    x = torch.randn(8, 4, 3, device="cuda")
    model(x)  # the first call is compared with one device, which reads values
    torch.cuda.set_sync_debug_mode("error")
    try:
        with handled() as records:
            model(x)
            model(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [(record.call_number, record.outputs[0].chunks) for record in records] == [
        (number, ((4, 4, 2),) * 2) for number in (2, 3)
    ]
    assert not dpaudit.get_report(model).undecided
    dpaudit.unwrap(model)
