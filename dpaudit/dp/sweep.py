"""Audits an example at other replica counts, and at the batch sizes at which faults show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dpaudit.core import axis_spec
from dpaudit.core.batch import Axes, Batch
from dpaudit.dp import examples
from dpaudit.dp.audit import FailsOnOneDevice, audit_call
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.rules.sweep_summary import Setting
from dpaudit.dp.wrappers import Target

REPLICAS = (2, 3, 4, 8)


def settings(replicas: Sequence[int], size: int, sizes: Sequence[int] | None) -> list[Setting]:
    """Return the pairs of replica count and batch size to try.

    Without ``sizes`` each count gets those that often fail.
    """

    def revealing_sizes(count: int) -> list[int]:
        # Even chunks, uneven ones, a last chunk of one, idle replicas, and fewer samples than replicas.
        return [size, 2 * count, 3 * count - 1, 2 * count - 1, count + 1, count - 1, 1]

    return list(
        dict.fromkeys(
            (count, samples) for count in replicas if count > 1 for samples in sizes or revealing_sizes(count)
        )
    )


def batch_axes(evidence: Evidence, batch: Batch) -> tuple[Axes, int] | None:
    """Return the inputs' batch axes and the batch size, or None if the example cannot be resized along them."""
    if not evidence.compared or evidence.cuts or evidence.full_call or evidence.per_replica_inputs:
        return None
    axes = dict(evidence.batch_axes)
    size = min(axis_spec.lengths(batch, axes).values(), default=0)
    return (axes, size) if size else None


def sweep(
    target: Target,
    name: str,
    batch: Batch,
    declared: Axes,
    layout: tuple[Axes, int],
    todo: Sequence[Setting],
    progress: Callable[[int, int], None],
) -> dict[Setting, Evidence]:
    """Return the evidence for each setting, except where the model fails on that batch size on one device too."""
    results, refused = {}, set()
    for done, (replicas, size) in enumerate(todo, 1):
        if size not in refused:
            try:
                other = replace(target, replicas=replicas, replicas_assumed=False)
                evidence = audit_call(other, name, examples.resized(batch, *layout, size), declared)
            except FailsOnOneDevice:
                evidence = None
            if evidence is None or any(fault.fatal for fault in evidence.faults):
                refused.add(size)
            else:
                results[replicas, size] = evidence
        progress(done, len(todo))
    return results
