"""One call, audited on emulated replicas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from dpaudit import wording
from dpaudit.entry import options
from dpaudit.entry.session import Session
from dpaudit.evidence import Evidence
from dpaudit.measure import sweep as sweeping
from dpaudit.measure.examination import examine
from dpaudit.measure.layers import layer_table
from dpaudit.report import AuditError, Report
from dpaudit.rules import diagnosis, settings
from dpaudit.run import axis_spec
from dpaudit.run.batch import Axes, Batch
from dpaudit.run.wrappers import Target, target_of

Progress = Callable[[int, int], None]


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
    """
    return run_audit(
        model,
        args,
        kwargs,
        replicas=replicas,
        dim=dim,
        batch_dims=batch_dims,
        ignore=ignore,
        sweep=sweep,
        layers=layers,
    )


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
) -> Report:
    """Raise ``AuditError`` unless the model is safe under ``nn.DataParallel``; otherwise return the report.

    Tries 2, 3, 4 and 8 replicas, and the batch sizes that end an epoch badly. ``replicas`` and ``batch_sizes`` bound
    that. ``fail_on`` is ``"warning"``, ``"error"`` or ``"never"``. The other arguments are those of ``audit``.
    """
    __tracebackhide__ = True
    options.choice("fail_on", fail_on, options.FAIL_LEVELS)
    counts = None if replicas is None else options.several("replicas", replicas, options.device_count)
    sizes = None if batch_sizes is None else options.several("batch_sizes", batch_sizes, options.batch_size)
    report = _audit(model, args, kwargs, counts, dim, batch_dims, Session(ignore=ignore), True, sizes).report()
    if options.fails(report, fail_on):
        raise AuditError(report)
    return report


def run_audit(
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
    progress: Progress = lambda done, total: None,
) -> Report:
    """``audit``, with a callback for the sweep's progress."""
    counts = None if replicas is None else [options.device_count("replicas", replicas)]
    return _audit(
        model, args, kwargs, counts, dim, batch_dims, Session(ignore=ignore), sweep, None, layers, progress
    ).report()


def declared_axes(batch_dims: Any, target: Target, batch: Batch) -> Axes:
    if batch_dims is None:
        return {}
    return axis_spec.resolve("batch_dims", batch_dims, target.module, batch, axis_spec.UNSET)


def _audit(
    model: nn.Module,
    args: Any,
    kwargs: Any,
    counts: list[int] | None,
    dim: int | None,
    batch_dims: Any,
    session: Session,
    sweep: bool,
    sizes: list[int] | None,
    layers: bool = False,
    progress: Progress = lambda done, total: None,
) -> Session:
    target = target_of(
        model, counts and max(counts[0], min(max(counts), 2)), None if dim is None else options.integer("dim", dim)
    )
    batch = Batch(*options.call_arguments(args, kwargs))
    batch.tensors()  # refuses arguments that contain themselves
    axis_spec.validate("batch_dims", batch_dims)
    declared, name = declared_axes(batch_dims, target, batch), session.name_of(target.module)
    first = examine(target, name, batch, declared)
    session.put_call("example", first.call)
    layout = sweeping.batch_axes(first) if sweep else None
    if layout is None:
        if sweep and first.compared:
            session.skip(
                "other batch sizes and replica counts",
                "the example cannot be resized until its inputs are split as they should be",
            )
        _record(session, first)
    else:
        todo = sweeping.settings(counts or [target.replicas, *sweeping.REPLICAS], layout[1], sizes)
        example = (target.replicas, layout[1])
        results = {example: first} if example in todo else {}
        others = [setting for setting in todo if setting != example]
        results |= {
            at: found for at, found in sweeping.sweep(target, name, batch, declared, layout, others, progress) if found
        }
        if refused := sorted({size for _, size in todo} - {size for _, size in results}):
            session.skip(
                f"batches of {wording.listing(refused, 9)}", "the model does not take them on one device either"
            )
        by_setting = {at: diagnosis.findings(found, session.ignore) for at, found in results.items()}
        session.record(settings.merged(by_setting, example))
        for at in sorted(settings.first_failures(by_setting) - {example}):
            session.put_call(at, results[at].call)
        for skip in diagnosis.not_checked(first):
            session.skip(skip.what, skip.reason)
    if layers:
        with session.shielded("the layer table"):
            session.layers = layer_table(target, batch)
    return session


def _record(session: Session, found: Evidence) -> None:
    session.record(diagnosis.findings(found, session.ignore))
    for skip in diagnosis.not_checked(found):
        session.skip(skip.what, skip.reason)
