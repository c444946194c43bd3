"""The names of DeepSpeed that dpaudit relies on. DeepSpeed itself is never imported here.

Its optimizers' flat shards need none of them, since they are recognised by their values.
"""

import sys
from typing import Any

from torch import nn

from dpaudit.core.torch_private.lookup import Feature

# Insists that train_batch_size is the product of the micro-batch size, the accumulation steps and the world size.
BATCH_ASSERTION = Feature("DeepSpeed's batch size on one device").on_import(
    "deepspeed.runtime.config", "DeepSpeedConfig._batch_assertion"
)
# Each returns whether a gradient is not finite, in which case the step is skipped.
OVERFLOW_CHECKS = [
    Feature("the steps that DeepSpeed's loss scaling skips").on_import(module, f"{owner}.has_overflow")
    for module, owner in (
        ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"),
        ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
        ("deepspeed.runtime.utils", "CheckOverflow"),
    )
]


def is_imported() -> bool:
    """Return whether the script has imported DeepSpeed."""
    return "deepspeed" in sys.modules


def module_in_engine(model: nn.Module) -> nn.Module:
    """Return the script's module if this is an engine of DeepSpeed's, and else the model itself."""
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return vars(model).get("module", model) if isinstance(model, engine) else model


def partition(parameter: Any) -> tuple[Any, Any, Any] | None:
    """Return a ZeRO-3 parameter's flat and padded shard, its whole shape and its process group; None for any other."""
    shard = getattr(parameter, "ds_tensor", None)
    return None if shard is None else (shard, parameter.ds_shape, parameter.ds_process_group)
