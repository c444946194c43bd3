"""The functions by which a script reports metrics, each with how to get the texts and dicts from its arguments."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dpaudit.core.torch_private import modes as private_modes


def _line(*values: Any, **options: Any) -> list[Any]:
    """Return the line as ``print`` joins it, so that a number keeps the word before it. Large tensors are left out."""
    with private_modes.no_function_modes():
        small = [value for value in values if not isinstance(value, Tensor) or value.numel() == 1]
    return [" ".join(map(str, small))]


def _record(logger: logging.Logger, record: logging.LogRecord) -> list[Any]:
    try:
        return [record.getMessage()]
    except (TypeError, ValueError):  # logging has told the script of its mistake
        return []


def _argument(position: int, name: str) -> Callable[..., list[Any]]:
    return lambda *args, **kwargs: [args[position] if len(args) > position else kwargs.get(name)]


def _scalar(writer: Any, tag: str, scalar_value: Any, *args: Any, **kwargs: Any) -> list[Any]:
    return [{tag: scalar_value}]


SINKS: list[tuple[str, str, Callable[..., list[Any]]]] = [
    ("builtins", "print", _line),
    ("sys", "stdout.write", lambda text: [] if "\r" in text else [text]),  # a progress bar goes by the clock
    ("logging", "Logger.handle", _record),
    ("json", "dump", _argument(0, "obj")),
    ("json", "dumps", _argument(0, "obj")),
    ("torch", "save", _argument(0, "obj")),
    *((module, "SummaryWriter.add_scalar", _scalar) for module in ("torch.utils.tensorboard.writer", "tensorboardX")),
    *(
        (f"{package}.loggers.csv_logs", "CSVLogger.log_metrics", _argument(1, "metrics"))
        for package in ("lightning.fabric", "lightning_fabric")
    ),
    ("transformers.trainer", "Trainer.log", _argument(1, "logs")),
    ("accelerate.accelerator", "Accelerator.log", _argument(1, "values")),
    ("wandb.sdk.wandb_run", "Callbacks.log", _argument(1, "data")),
    ("mlflow", "log_metrics", _argument(0, "metrics")),
    ("mlflow", "log_metric", lambda key, value, *args, **kwargs: [{key: value}]),
]
# These take a metric's name and value, and report it later, when the script's line is off the stack.
DEFERRED = [(f"{package}.core.module", "LightningModule.log") for package in ("lightning.pytorch", "pytorch_lightning")]
# These are only counted, for the record of what was covered.
CHECKPOINTS = [("torch", "save"), ("safetensors.torch", "save_file"), ("torch.distributed.checkpoint", "save")]
