"""The batches that have not come yet: other replica counts, and the batch sizes at which faults show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dpaudit.evidence import Evidence
from dpaudit.measure import examples
from dpaudit.measure.examination import FailsOnOneDevice, examine
from dpaudit.run.batch import Axes, Batch
from dpaudit.run.wrappers import Target

REPLICAS = (2, 3, 4, 8)

Setting = tuple[int, int]  # replicas, samples


def settings(replicas: Sequence[int], size: int, sizes: Sequence[int] | None) -> list[Setting]:
    def telling(count: int) -> list[int]:
        # Even chunks, uneven ones, a last chunk of one, idle replicas, and fewer samples than replicas.
        return [size, 2 * count, 3 * count - 1, 2 * count - 1, count + 1, count - 1, 1]

    return list(dict.fromkeys((count, n) for count in replicas if count > 1 for n in sizes or telling(count)))


def batch_axes(found: Evidence) -> tuple[Axes, int] | None:
    """The inputs' batch axes and the number of samples, if the example can be resized along them."""
    records = [record for record in found.call.inputs if record.batch_dim is not None and record.shape]
    sizes = [record.shape[record.batch_dim] for record in records if record.shape and record.batch_dim is not None]
    if not found.compared or found.cuts or found.per_replica_inputs or not sizes or not min(sizes):
        return None
    return {record.path: record.batch_dim for record in records}, min(sizes)


def sweep(
    target: Target,
    name: str,
    batch: Batch,
    declared: Axes,
    layout: tuple[Axes, int],
    todo: Sequence[Setting],
    progress: Callable[[int, int], None],
) -> Iterator[tuple[Setting, Evidence | None]]:
    """The evidence for each setting; None where the model does not take that batch size on one device either."""
    refused = set()
    for done, (replicas, size) in enumerate(todo):
        progress(done, len(todo))
        found = None
        if size not in refused:
            try:
                found = examine(
                    replace(target, replicas=replicas), name, examples.resized(batch, *layout, size), declared
                )
            except FailsOnOneDevice:
                refused.add(size)
        is_usable = found is not None and not any(fault.fatal for fault in found.faults)
        yield (replicas, size), found if is_usable else None
    progress(len(todo), len(todo))
