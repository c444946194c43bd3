"""Keeps a script's arguments from overruling the variables that switch its experiment tracker off."""

import os
from typing import Any

from dpaudit.isolation.inside.patching import FunctionPatch


def _disabled_run(original: Any) -> Any:
    return lambda *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"})


def _no_login(original: Any) -> Any:
    return lambda *args, **kwargs: True


def _unchanged_uri(original: Any) -> Any:
    return lambda uri: None


def _local_client(original: Any) -> Any:
    def __init__(client: Any, tracking_uri: str | None = None, *args: Any, **kwargs: Any) -> None:
        original(client, os.environ.get("MLFLOW_TRACKING_URI"), *args, **kwargs)

    return __init__


PATCHES: list[FunctionPatch] = [
    ("wandb", "init", _disabled_run),
    ("wandb", "login", _no_login),
    ("mlflow", "set_tracking_uri", _unchanged_uri),
    ("mlflow", "MlflowClient.__init__", _local_client),
]
