"""One call, audited on emulated replicas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from dpaudit.core import axis_spec, options
from dpaudit.core.batch import Batch
from dpaudit.core.session import Session
from dpaudit.dp import sweep as sweeping
from dpaudit.dp.audit import audit_call
from dpaudit.dp.declared_axes import declared_axes
from dpaudit.dp.layers import layer_table
from dpaudit.dp.rules import diagnosis, settings
from dpaudit.dp.wrappers import target_of
from dpaudit.report import wording
from dpaudit.report.report import AuditError, Report

Progress = Callable[[int, int], None]


def _quietly(done: int, total: int) -> None:
    pass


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
    job = _Job(model, args, kwargs, max(counts[0], min(max(counts), 2)) if counts else None, dim, batch_dims, ignore)
    job.sweep(counts, sizes)
    report = job.session.report()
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
    progress: Progress = _quietly,
) -> Report:
    """``audit``, with a callback for the sweep's progress."""
    count = None if replicas is None else options.device_count("replicas", replicas)
    job = _Job(model, args, kwargs, count, dim, batch_dims, ignore)
    if sweep:
        job.sweep([count] if count else None, None, progress)
    else:
        job.record_example()
    if layers:
        with job.session.guarded("the layer table"):
            job.session.layers = layer_table(job.target, job.batch)
    return job.session.report()


class _Job:
    """Checks the arguments and examines the user's example."""

    def __init__(
        self, model: nn.Module, args: Any, kwargs: Any, replicas: int | None, dim: Any, batch_dims: Any, ignore: Any
    ) -> None:
        self.session = Session(ignore=ignore)
        self.target = target_of(model, replicas, None if dim is None else options.integer("dim", dim))
        self.batch = Batch(*options.call_arguments(args, kwargs))
        axis_spec.validate("batch_dims", batch_dims)
        self.declared = declared_axes(batch_dims, self.target, self.batch)
        self.example = audit_call(self.target, self.session.model_name(self.target.module), self.batch, self.declared)
        self.session.put_call("example", self.example.full_call or self.example.call)
        self.session.note(*diagnosis.not_checked(self.example))

    def record_example(self) -> None:
        self.session.record(diagnosis.findings(self.example, self.session.ignored))

    def sweep(self, counts: list[int] | None, sizes: list[int] | None, progress: Progress = _quietly) -> None:
        session, layout = self.session, sweeping.batch_axes(self.example, self.batch)
        if layout is None:
            session.skip("other batch sizes and replica counts", "this example cannot be resized along its batch axes")
            self.record_example()
            return
        own = self.target.replicas, layout[1]
        todo = sweeping.settings(counts or [self.target.replicas, *sweeping.REPLICAS], layout[1], sizes)
        results = {own: self.example} if own in todo else {}
        others = [setting for setting in todo if setting != own]
        name = self.example.call.model
        results |= sweeping.sweep(self.target, name, self.batch, self.declared, layout, others, progress)
        if refused := sorted({size for _, size in todo} - {size for _, size in results}):
            what, reason = f"batches of {wording.listing(refused, 9)}", "the model fails on them on one device too"
            session.skip(what, reason, "limit" if results else "inconclusive")
        if not results:
            self.record_example()
        for found in results.values():
            session.note_split(found.call)
        if results:
            replicas, samples = (sorted(set(numbers)) for numbers in zip(*results, strict=True))
            session.compared = (
                f"compared {name} on {wording.listing(replicas)} emulated replicas with one device, "
                f"for batches of {wording.listing(samples, 16)}"
            )
        by_setting = {at: diagnosis.findings(found, session.ignored) for at, found in results.items()}
        for at, finding in settings.merged(by_setting, own):
            session.record([finding])
            if at != own:
                session.put_call(at, results[at].call)
