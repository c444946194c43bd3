"""Compares one call of a model between the CPU and the GPU, and turns the outcome into a report."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.core.batch import tensor_records
from dpaudit.core.session import Session
from dpaudit.core.unwrapping import unwrap
from dpaudit.ops.replay.comparison import Comparison
from dpaudit.ops.replay.model_call import ModelCall
from dpaudit.ops.replay.op_call import Side
from dpaudit.ops.rules import differences
from dpaudit.report import wording
from dpaudit.report.records import Call
from dpaudit.report.report import Report
from dpaudit.virtual import machine


def compare_call(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    session: Session,
    repro_folder: Path | None,
) -> Report:
    """Compare ``model(*args, **kwargs)``, and return the session's report.

    Raises ValueError if the model fails on these inputs and no finding explains why.
    """
    inputs = tensor_records(trees.call_tensors(args, kwargs))
    model = unwrap(model, runnable=True)  # replicas' threads and compiled kernels hide their operations

    gpu = second_device()
    comparison = Comparison(model, partial(ModelCall, model, args, kwargs, gpu is not None), gpu, repro_folder)
    comparison.run()
    session.record(differences.findings(comparison.differences, comparison.faults))
    if comparison.error is not None:
        error = wording.error(comparison.error)
        if not any(finding.severity == "error" for finding in session.report().findings):
            raise ValueError(
                f"the model fails on these inputs, and no check explains it: {error}"
            ) from comparison.error
        session.skip("the rest of the run", f"it raised {error}")
    if gpu is None:
        session.skip("the comparison of CPU and GPU", "there is no GPU, so only the operation checks ran")
    session.note(*comparison.skipped)
    name = getattr(model, "__name__", type(model).__name__)
    training = getattr(model, "training", False) is True
    session.put_call(name, Call(name, inputs, tensor_records(comparison.outputs), runner="devices", training=training))
    return session.report()


def second_device() -> Side | None:
    """Return the real GPU, or None. Under virtual GPUs it is the device that backs them."""
    virtual = machine.active()
    if virtual is not None:
        return None if virtual.backing.type == "cpu" else Side(virtual.backing)
    return Side(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
