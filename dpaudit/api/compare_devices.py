"""compare_devices: the CPU against the GPU, operation by operation."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpaudit.core import options, trees
from dpaudit.core.batch import tensor_records
from dpaudit.core.session import Session
from dpaudit.ops.replay.comparison import Comparison
from dpaudit.ops.replay.model_call import ModelCall
from dpaudit.ops.replay.op_call import Side
from dpaudit.ops.rules import differences
from dpaudit.ops.sites import inner_module
from dpaudit.report import wording
from dpaudit.report.records import Call
from dpaudit.report.report import Report
from dpaudit.virtual import machine


def compare_devices(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Any = None,
    *,
    ignore: str | Iterable[str] = (),
    save_repro: str | os.PathLike[str] | None = None,
) -> Report:
    """Call ``model`` where it lives, and replay each operation, forward and backward, on the other device.

    Both devices get the same inputs in the same layout, so rounding does not pile up and the operation that
    disagrees is named. ``save_repro`` is a folder for scripts that reproduce such operations. Without a GPU,
    only the operation checks run.
    """
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise TypeError(f"model must be a module or a function, not a class: pass an instance, {model.__name__}(...)")
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    args, kwargs = options.call_arguments(args, kwargs)
    inputs = tensor_records(trees.call_tensors(args, kwargs))
    session, folder = Session(ignore=ignore), _folder(save_repro)
    model = inner_module(model)  # replicas' threads and compiled kernels do not show their operations

    gpu = second_device()
    comparison = Comparison(model, partial(ModelCall, model, args, kwargs, gpu is not None), gpu, folder)
    comparison.run()
    session.record(differences.findings(comparison.differences, comparison.faults))
    if comparison.error is not None:
        error = wording.error(comparison.error)
        if not any(found.severity == "error" for found in session.report().findings):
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
    """The real GPU, if there is one. Virtual GPUs compute on their backing device."""
    virtual = machine.active()
    if virtual is not None:
        return None if virtual.backing.type == "cpu" else Side(virtual.backing)
    return Side(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None


def _folder(save_repro: Any) -> Path | None:
    if save_repro is None:
        return None
    if not isinstance(save_repro, str | os.PathLike):
        raise TypeError(f"save_repro must be the path of a folder, not {type(save_repro).__name__}")
    folder = Path(save_repro)
    if not (nearest := next(path for path in (folder, *folder.absolute().parents) if path.exists())).is_dir():
        raise ValueError(f"save_repro must be a folder, but {nearest} is a file")
    return folder
