"""Runs one example batch whole and split in various ways, and measures each split against the whole."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from dpaudit.core import axis_spec, numerics, tolerances, trees
from dpaudit.core.batch import Axes, Batch, chunk_rows, has_axis, is_array, is_list
from dpaudit.core.numerics import Gap
from dpaudit.core.paths import OUTPUT, KeyPath, root
from dpaudit.dp import examples, structure, subclasses
from dpaudit.dp.divergence import Alignment
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.emulator.runs import Forward, Run, Setup
from dpaudit.dp.emulator.trace import Trace
from dpaudit.dp.evidence import Output
from dpaudit.dp.precision import precision_of
from dpaudit.dp.relations import as_mean_or_sum, relate
from dpaudit.dp.splits import Split


class Experiment:
    """One example batch, its one-device reference run, and the means to run it again in chunks.

    ``establish_reference`` comes first. It sets ``reference`` (the run), ``whole`` (its forward) and the tolerances.
    ``scatter``, ``cut`` and ``again`` then each return a measured ``Split``.
    """

    def __init__(self, emulator: Emulator, inputs: Batch, setup: Setup) -> None:
        self.emulator, self.dim, self.replicas = emulator, emulator.target.dim, emulator.target.replicas
        self.inputs = self.reference_inputs = inputs
        self.modules = dict(emulator.module.named_modules())
        self.scattered = inputs.scattered()
        sizes = {
            path: tensor.shape[self.dim]
            for path, tensor in self.scattered.items()
            if not tensor.is_nested and has_axis(tensor, self.dim)
        }
        self.lead_input: KeyPath | None = next(iter(sizes), None)  # the input that the batch size is taken from
        self.size = next(iter(sizes.values()), 0)
        # The axes that scatter takes for granted, for the inputs whose length allows it.
        self.scatter_axes: dict[KeyPath, Any] = {
            path: self.dim % self.scattered[path].dim()
            for path, size in sizes.items()
            if size == self.size or (self.size and size and size % self.size == 0)
        }
        if emulator.target.takes_axes:
            self._use_in_dims(vars(emulator.target.wrapper)["in_dims"])
        self.per_replica: list[KeyPath] = []  # inputs that are repeated for each replica
        self._set_aside: dict[KeyPath, Any] = {}  # their entries of `scatter_axes`
        self.noise: dict[KeyPath, Gap] = {}  # how far rounding alone moves each output, once that is measured
        self.setup = setup
        # Half precision would hide small faults, so it is held to float32's tolerance, and if need be run in float32.
        self.can_widen = True
        self._whole_trace: Trace | None = None
        self._latest_cut: tuple[Setup, Split] | None = None
        self._hides_samples = any(
            (is_array(node) and path not in self.scattered and self.size in node.shape)
            or (is_list(node) and len(node) == self.size)
            for path, node in inputs.nodes()
        )

    def _use_in_dims(self, in_dims: Any) -> None:
        """Take the batch axes and the batch size from the ``in_dims`` of a ``dpaudit.DataParallel``."""
        axes = axis_spec.resolve("in_dims", in_dims, self.emulator.module, self.inputs, self.dim)
        self.scatter_axes = {path: axis for path, axis in axes.items() if axis is not None}
        self.lead_input, self.size = next(iter(axis_spec.lengths(self.inputs, axes).items()), (None, 0))
        self.dim = next((axis for axis in axes.values() if isinstance(axis, int)), self.dim)

    @property
    def cuts_by_sample(self) -> bool:
        """Whether, going by sizes, scatter cuts all per-sample data and nothing else."""
        if self.emulator.target.custom_scatter:
            return True
        in_step = bool(self.scatter_axes) and self.scattered.keys() <= {*self.scatter_axes, *self.per_replica}
        lengths = (self.scattered[path].shape[self.dim] for path in self.scatter_axes)
        return in_step and not self._hides_samples and all(self.is_cut_in_step(n, self.size) for n in lengths)

    def is_cut_in_step(self, length: int, size: int) -> bool:
        """Return whether scatter cuts ``length`` rows, several to each of ``size`` samples, between samples."""
        wanted = [len(rows) * length // max(size, 1) for rows in chunk_rows(size, self.replicas)]
        return wanted == [len(rows) for rows in chunk_rows(length, self.replicas)]

    def run_reference(self, **changes: Any) -> Run:
        """Run the whole batch, and keep that as the reference. ``changes`` apply to this run only."""
        self.reference = self.emulator.whole(self.reference_inputs, replace(self.setup, **changes))
        self.whole = self.reference.forwards[0]
        self.precision = precision_of(self.whole, self.emulator.backing, self.can_widen)
        self.tolerance, self.jitter = self.precision.tolerance, tolerances.DP_JITTER_FACTOR * self.precision.rounding
        if not self.setup.widened:
            self.native_precision = precision_of(self.whole, self.emulator.backing, widened=False)
        self._whole_trace = self._latest_cut = None
        return self.reference

    def establish_reference(self, **changes: Any) -> None:
        """Run the whole batch for the first time. Of an input that is repeated for each replica it gets one copy."""
        if self.emulator.target.custom_scatter and not self.emulator.target.takes_axes:
            chunks = self.emulator.split(self.inputs, self.setup).chunks
            self.setup = replace(self.setup, through_wrapper=subclasses.changes_arguments(self.inputs, chunks))
        repeated = (
            []
            if self.emulator.target.takes_axes
            else examples.repeated_per_replica(self.inputs, self.dim, self.replicas)
        )
        candidates = [path for path in repeated if self.scattered[path].numel() == self.replicas]
        tables = [path for path in repeated if examples.is_table(self.scattered[path], self.dim, self.size)]
        self._one_copy_of([path for path in candidates if self.replicas != self.size] + tables)
        modules = len(sys.modules)
        self.run_reference(**changes)
        if self.whole.drew_random and len(sys.modules) > modules:  # it may have been a late import that drew
            self.run_reference(**changes)
        # With one sample to a replica such an input looks like per-sample data, until it is broadcast into an output.
        outputs = trees.tensors(self.whole.output, root()).values() if candidates else ()
        broadcast = [output.shape for output in outputs if examples.is_uniform(output, self.dim)]
        if late := [path for path in candidates if not self.per_replica and self.scattered[path].shape in broadcast]:
            self._one_copy_of(late)
            self.run_reference(**changes)
        # Sizes can mislead either way, and then one device raises.
        for paths in (repeated, *([path] for path in repeated[:4] if repeated[1:]), []):
            if self.whole.failure and self.per_replica != paths:
                self._one_copy_of(paths)
                self.run_reference(**changes)
        if self.whole.failure and self.emulator.target.custom_scatter and not self.emulator.target.takes_axes:
            self._join_chunk_lists(changes)

    def _join_chunk_lists(self, changes: dict[str, Any]) -> None:
        """Give one device, joined, each argument that is a list of chunks already, as a parallel criterion's is."""
        if joined := examples.with_chunk_lists_joined(self.inputs, self.dim, self.replicas):
            self.reference_inputs, self.setup = joined, replace(self.setup, through_wrapper=False)
            self.run_reference(**changes)

    def subclass_drops_samples(self, split: Split) -> bool:
        """Return whether a subclass's scatter hands out fewer samples than the batch has."""
        is_judged = (
            self.emulator.target.custom_scatter and not self.setup.through_wrapper and self.lead_input is not None
        )
        return is_judged and 0 < sum(map(self.rows_in, split.run.chunks)) < self.size

    def nan_outputs(self) -> list[KeyPath]:
        """Return the paths of the outputs that are all NaN on one device."""
        outputs = trees.tensors(self.whole.output, OUTPUT).items()
        return [
            path
            for path, tensor in outputs
            if tensor.is_floating_point() and tensor.numel() and numerics.dense(tensor).isnan().all()
        ]

    def _one_copy_of(self, paths: list[KeyPath]) -> None:
        """Treat these inputs as repeated for each replica, so that the reference gets only their first chunk."""
        axes = self.scatter_axes | self._set_aside
        self.per_replica, self._set_aside = paths, {path: axes[path] for path in paths if path in axes}
        self.scatter_axes = {path: axis for path, axis in axes.items() if path not in paths}
        self.reference_inputs = self.for_one_device(self.inputs)

    def for_one_device(self, inputs: Batch) -> Batch:
        """Return the inputs with one copy of each that is repeated for each replica."""
        return inputs.with_tensors(
            lambda path, tensor: tensor.chunk(self.replicas, self.dim)[0] if path in self.per_replica else tensor
        )

    def rows_in(self, chunk: Batch) -> int:
        """Return the number of samples in a chunk."""
        lead_input = dict(chunk.nodes()).get(self.lead_input or root())
        if self._is_repacked(chunk):
            lead_input = next(iter(chunk.tensors().values()), None)
        if isinstance(lead_input, Tensor):
            return lead_input.shape[self.dim] if has_axis(lead_input, self.dim) else 1
        return 0 if lead_input is None else len(lead_input)

    def share_of(self, forward: Forward) -> float:
        """Return the fraction of the batch's samples that a forward was given."""
        return self.rows_in(forward.inputs) / max(self.size, 1)

    def _is_repacked(self, chunk: Batch) -> bool:
        """Return whether a subclass's scatter makes other arguments than it is given."""
        is_foreign = self.emulator.target.custom_scatter and not self.emulator.target.takes_axes
        return is_foreign and chunk.tensors().keys() != self.inputs.tensors().keys()

    def scatter(self, **changes: Any) -> Split:
        """Run the DataParallel itself, and return the measured split.

        ``changes`` to the setup apply to this run only.
        """
        run = self.emulator.split(self.inputs, replace(self.setup, **changes))
        if any(map(self._is_repacked, run.chunks)):
            self.scatter_axes = {}
        chunks = run.chunks[: len(run.forwards)]
        collated = self.setup.through_wrapper and subclasses.collated_counts(self.inputs, chunks, self.dim)
        bounds = accumulate(collated or map(self.rows_in, chunks), initial=0)
        rows: list[Sequence[int]] = [range(start, stop) for start, stop in pairwise(bounds)]
        size = sum(map(len, rows)) if self.emulator.target.custom_scatter else self.size
        return self.measure(run, size, rows, self.scatter_axes, by_scatter=True)

    def cut(self, axes: Axes, size: int, rows: Sequence[Sequence[int]] | None = None) -> Split:
        """Run replicas on chunks cut along these axes, and return the measured split.

        ``rows`` lists each chunk's samples, and defaults to those of ``torch.chunk``. A search for the batch axes ends
        on the cut that the audit goes on with, so the latest cut is not run and traced again.
        """
        rows = list(chunk_rows(size, self.replicas) if rows is None else rows)
        setup, latest = self._latest_cut or (None, None)
        if latest and setup is self.setup and (latest.axes, latest.size, latest.rows) == (axes, size, rows):
            return replace(self.measure(latest.run, size, rows, axes, by_scatter=False), alignments=latest.alignments)
        self._latest_cut = latest = None  # its tensors are not needed while the next one runs
        chunks = [self.reference_inputs.select(axes, size, chunk) for chunk in rows]
        run = self.emulator.parts(chunks, replace(self.setup, rows=rows))
        self._latest_cut = self.setup, self.measure(run, size, rows, axes, by_scatter=False)
        return self._latest_cut[1]

    def again(self, split: Split, **changes: Any) -> Split:
        """Rerun a split's chunks under the current setup, and return the new split."""
        setup = replace(self.setup, **changes)
        if split.by_scatter and not setup.no_replicas:
            return self.scatter(**changes)
        run = self.emulator.parts(split.run.chunks[: len(split.rows)], setup)
        return self.measure(run, split.size, split.rows, split.axes, by_scatter=False)

    def measure(self, run: Run, size: int, rows: list[Sequence[int]], axes: Axes, by_scatter: bool) -> Split:
        """Compare each output of a run with the reference, and return the result as a split."""
        returned = [forward for forward in run.forwards if not forward.failure]
        values, on_host = [forward.output for forward in returned], [forward.on_host for forward in returned]
        slots = list(
            structure.slots(values, on_host, self.whole.output, run.output if run.gathered else structure.MISSING)
        )
        split = Split(run, size, rows, axes, by_scatter, by_scatter and self._miscounted(run), slots)
        if not run.crashed:
            counts, wrong = [len(chunk) for chunk in rows], set[int]()
            for slot in slots:
                output = relate(slot, counts, self.dim, self.tolerance, self.noise)
                if output.relation == "same" and len(rows) > 1 and self._varies_by_chunk(slot, axes):
                    output = as_mean_or_sum(slot, output, counts, self.tolerance, self.noise.get(output.path))
                split.outputs.append(output)
                if len(wrong) < len(rows):
                    wrong.update(self._wrong_shares(slot, output))
            split.wrong = sorted(wrong)
        return split

    def _varies_by_chunk(self, slot: structure.Slot, axes: Axes) -> bool:
        """Return whether an output is computed from a chunk's samples, however alike the replicas' values are now.

        A fresh classifier has nearly the same loss on every chunk, and may have exactly the same accuracy.
        """
        if self.whole.reads_values and not all(numerics.same_values(slot.pieces[0], rest, 0) for rest in slot.pieces):
            return True  # by way of Python numbers, which no trace follows
        cut = [path for path, axis in axes.items() if axis is not None]
        if not cut and self.emulator.target.custom_scatter:
            cut = list(self.inputs.tensors())
        node = self.whole_trace().outputs.get(slot.output.path) if cut else None
        return node is not None and any(source.is_within(path) for source in node.value_sources for path in cut)

    def draws_match(self, run: Run) -> bool:
        """Return whether each forward of a run drew the random numbers that one device drew, or none did."""
        return all(forward.draws == self.whole.draws and not forward.made_generator for forward in run.forwards)

    def _miscounted(self, run: Run) -> bool:
        """Return whether the inputs made different numbers of chunks, so that rows were lost or a replica lacks one."""
        if self.emulator.target.custom_scatter or not run.chunks:
            return False
        given = [chunk.tensors() for chunk in run.chunks]
        return any(
            any(path not in tensors for tensors in given)
            or (path not in self.per_replica and sum(tensors[path].numel() for tensors in given) < tensor.numel())
            for path, tensor in self.scattered.items()
        )

    def _wrong_shares(self, slot: structure.Slot, output: Output) -> list[int]:
        """Return the replicas whose share of an output differs from the reference."""
        if output.relation != "different" or not isinstance(slot.whole, Tensor):
            return []
        if output.axis is None:
            return [index for index, piece in enumerate(slot.pieces) if piece.dim() != slot.whole.dim()]
        shares = slot.whole.split([piece.shape[output.axis] for piece in slot.pieces], output.axis)
        pairs = enumerate(zip(slot.pieces, shares, strict=True))
        return [index for index, (piece, share) in pairs if numerics.gap(piece, share, self.tolerance).outliers]

    @property
    def trace_tolerance(self) -> float:
        """The tolerance for intermediate values, raised to the rounding noise measured in the outputs."""
        return max(
            [self.tolerance, *(min(noise.largest, tolerances.DP_MAX_TRACE_NOISE) for noise in self.noise.values())]
        )

    def traced_whole(self) -> Trace:
        """Run the whole batch with tracing, and return the new trace."""
        self._whole_trace = _trace_of(self.emulator.whole(self.reference_inputs, replace(self.setup, traced=True)))
        return self._whole_trace

    def whole_trace(self) -> Trace:
        """Return the whole batch's trace, running it if there is none yet."""
        return self._whole_trace or self.traced_whole()

    def alignment(self, split: Split, index: int | None = None) -> Alignment:
        """Return one replica's trace matched with the whole batch's; by default the failing replica's."""
        index = split.failing() if index is None else index
        if index not in split.alignments:
            run = self.emulator.parts(
                [split.run.forwards[index].inputs], replace(self.setup, traced=True, rows=[split.rows[index]]), index
            )
            traces = _trace_of(run), self.whole_trace()
            split.alignments[index] = Alignment(*traces, split.rows[index], split.size, self.trace_tolerance)
        return split.alignments[index]

    def same_outcome(
        self, first: Sequence[Forward], second: Sequence[Forward], devices: bool = False, exactly: bool = False
    ) -> bool:
        """Return whether two runs of the same chunks agree in errors, outputs and written weights.

        With ``devices`` they must also have as many device faults, and with ``exactly`` no tolerance applies.
        """

        def outcome(forwards: Sequence[Forward]) -> Any:
            return [
                (
                    forward.failure and forward.failure.error,
                    forward.output,
                    forward.writes.keys() & self.emulator.tensors,
                    devices and len(forward.misplaced),
                )
                for forward in forwards
            ]

        return numerics.same_values(outcome(first), outcome(second), 0 if exactly else self.tolerance)


def _trace_of(run: Run) -> Trace:
    trace = run.forwards[0].trace
    assert trace is not None
    return trace
