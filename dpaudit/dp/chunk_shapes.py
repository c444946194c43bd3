"""Computes the shapes of the chunks that scatter makes, without running the model."""

from collections.abc import Mapping

import torch

from dpaudit.core.batch import Batch
from dpaudit.core.paths import KeyPath
from dpaudit.dp import wrappers
from dpaudit.report.records import Shape
from dpaudit.virtual.gpus import VirtualGpus


def scattered_shapes(target: wrappers.Target, batch: Batch) -> list[Mapping[KeyPath, Shape]]:
    """Return, for each replica, the shape of each tensor that the target's scatter would give it."""
    twin = wrappers.copy_on_devices(target.wrapper, target.module, target.replicas, target.dim)
    with torch.no_grad(), VirtualGpus(target.replicas):
        return [chunk.shapes() for chunk in wrappers.chunks_of(*twin.scatter(*batch, twin.device_ids))]
