"""The batches that have not come yet: other replica counts, and the batch sizes at which faults show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dpaudit.core.batch import Axes, Batch
from dpaudit.dp import examples
from dpaudit.dp.audit import FailsOnOneDevice, audit_call
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.rules.settings import Setting
from dpaudit.dp.wrappers import Target

REPLICAS = (2, 3, 4, 8)


def settings(replicas: Sequence[int], size: int, sizes: Sequence[int] | None) -> list[Setting]:
    def telling(count: int) -> list[int]:
        # Even chunks, uneven ones, a last chunk of one, idle replicas, and fewer samples than replicas.
        return [size, 2 * count, 3 * count - 1, 2 * count - 1, count + 1, count - 1, 1]

    return list(dict.fromkeys((count, n) for count in replicas if count > 1 for n in sizes or telling(count)))


def batch_axes(found: Evidence, batch: Batch) -> tuple[Axes, int] | None:
    """The inputs' batch axes and the number of samples, if the example can be resized along them."""
    records = [record for record in found.call.inputs if record.batch_dim is not None and record.shape]
    sizes = [record.shape[record.batch_dim] for record in records if record.shape and record.batch_dim is not None]
    if not found.compared or found.cuts or found.full_call or found.per_replica_inputs or not sizes or not min(sizes):
        return None
    paths = {str(path): path for path in batch.tensors()}
    return {paths[record.path]: record.batch_dim for record in records}, min(sizes)


def sweep(
    target: Target,
    name: str,
    batch: Batch,
    declared: Axes,
    layout: tuple[Axes, int],
    todo: Sequence[Setting],
    progress: Callable[[int, int], None],
) -> dict[Setting, Evidence]:
    """The evidence for each setting, except where the model does not take that batch size on one device either."""
    results, refused = {}, set()
    for done, (replicas, size) in enumerate(todo, 1):
        if size not in refused:
            try:
                found = audit_call(
                    replace(target, replicas=replicas), name, examples.resized(batch, *layout, size), declared
                )
            except FailsOnOneDevice:
                found = None
            if found is None or any(fault.fatal for fault in found.faults):
                refused.add(size)
            else:
                results[replicas, size] = found
        progress(done, len(todo))
    return results
