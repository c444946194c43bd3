"""Notes whether the script evaluates. That is still wanted once the reference has failed, and the recording stopped."""

from typing import Any

import torch
from torch import nn

from dpaudit.compare.folder import EVALUATED, Folder
from dpaudit.core import taps
from dpaudit.core.patches import patched
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.observe.model_calls import observing_model_calls

__tracebackhide__ = True


def noting_evaluations(folder: Folder) -> patched:
    """Return a block that sets a flag in the folder when a model that is not frozen is called without gradients."""
    is_noted = False

    def enter(module: nn.Module, args: Any, kwargs: Any) -> bool:
        nonlocal is_noted
        if not (is_noted or torch.is_grad_enabled() or taps.is_paused()):
            is_inferring_shapes = module.training and private_dtensor.in_pipeline()
            with private_dispatcher.unobserved():
                is_noted = not is_inferring_shapes and any(weight.requires_grad for weight in module.parameters())
            if is_noted:
                folder.claim(EVALUATED)
        return True

    return observing_model_calls(enter, lambda module, output, returned: None)
