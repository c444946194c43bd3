"""The entry points ``audit`` and ``assert_parallel_safe``, which audit one example call on emulated replicas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from dpaudit.core import options
from dpaudit.dp.example_audit import ExampleAudit
from dpaudit.report.report import AuditError, Report


def audit(
    model: nn.Module,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    replicas: int | None = None,
    dim: int | None = None,
    batch_dims: Any = None,
    ignore: str | Iterable[str] = (),
    sweep: bool = False,
    layers: bool = False,
    loss_fn: Callable[[Any], Tensor] | None = None,
) -> Report:
    """Say whether ``nn.DataParallel`` would compute, for this call, what one device does. Needs no GPU.

    Args:
        model: a module, an ``nn.DataParallel`` or a subclass of it.
        args: the positional arguments of the call, or a single tensor.
        kwargs: its keyword arguments.
        replicas: defaults to a DataParallel's own count, then to the machine's GPUs, and is at least 2.
        dim: the axis that is split. Defaults to a DataParallel's own, then to 0.
        batch_dims: the inputs' batch axes, written like ``in_dims`` of ``dpaudit.DataParallel``. Measured if not given.
        ignore: rule names, each optionally narrowed to a path or module: ``"scalar-gather:*loss*"``.
        sweep: also try other batch sizes and, unless ``replicas`` is given, other replica counts.
        layers: add torchinfo's layer table for one chunk.
        loss_fn: for a model that returns its loss: how the script turns the output into the scalar for backward, such
            as ``lambda output: output.loss.mean()``. The loss is then judged by its gradient.
    """
    return ExampleAudit(model, args, kwargs, replicas, dim, batch_dims, ignore, loss_fn).report(sweep, layers)


def assert_parallel_safe(
    model: nn.Module,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    replicas: int | Sequence[int] | None = None,
    batch_sizes: int | Sequence[int] | None = None,
    dim: int | None = None,
    batch_dims: Any = None,
    ignore: str | Iterable[str] = (),
    fail_on: str = "warning",
    loss_fn: Callable[[Any], Tensor] | None = None,
) -> Report:
    """Raise ``AuditError`` unless the model is safe under ``nn.DataParallel``; otherwise return the report.

    Tries 2, 3, 4 and 8 replicas, and the batch sizes that end an epoch badly. ``replicas`` and ``batch_sizes`` bound
    that. ``fail_on`` is ``"warning"``, ``"error"`` or ``"never"``. The other arguments are those of ``audit``.
    """
    __tracebackhide__ = True
    options.choice("fail_on", fail_on, options.FAIL_LEVELS)
    counts = None if replicas is None else options.several("replicas", replicas, options.device_count)
    sizes = None if batch_sizes is None else options.several("batch_sizes", batch_sizes, options.batch_size)
    # The example itself runs on the first count given; on two replicas if that is 1 and a later count is not.
    example_replicas = max(counts[0], min(max(counts), 2)) if counts else None
    example = ExampleAudit(model, args, kwargs, example_replicas, dim, batch_dims, ignore, loss_fn)
    report = example.sweep_report(counts, sizes)
    if options.fails(report, fail_on):
        raise AuditError(report)
    return report
