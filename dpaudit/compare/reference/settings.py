"""Makes the reference's optimizer take one step with the ranks' settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from dpaudit.observe.optimizers import Hyperparameters


@contextmanager
def with_settings(optimizer: Optimizer, settings: Hyperparameters) -> Iterator[None]:
    """Use these hyperparameters inside the block. The schedule goes on from the reference's own values afterwards."""
    before = [dict(group) for group in optimizer.param_groups]
    changed = [(number, name.partition("[")[0]) for number, name in settings]
    for (number, name), value in settings.items():
        group = optimizer.param_groups[number]
        if name.startswith("betas"):
            group["betas"] = tuple(
                value if f"[{position}]" in name else beta for position, beta in enumerate(group["betas"])
            )
        else:
            group[name] = value
    try:
        yield
    finally:
        for number, name in changed:
            optimizer.param_groups[number][name] = before[number][name]
