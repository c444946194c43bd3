"""The audit of one call. Each fault that is found is undone for the following runs, so that the next one can show."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dpaudit import evidence
from dpaudit.evidence import Cause, Evidence, Output, WrongCut
from dpaudit.measure import batch_axes, departures, examples, fixes, gradients, state, survey
from dpaudit.measure.batch_axes import Layout
from dpaudit.measure.closeness import gap
from dpaudit.measure.trial import Attempt, Trial
from dpaudit.records import AxisSource, Call, NotChecked
from dpaudit.run import trees
from dpaudit.run.batch import Axes, shape_of
from dpaudit.run.lab.runs import Piece

_HALF = {torch.float16, torch.bfloat16}


class Investigation:
    def __init__(self, trial: Trial, declared: Axes) -> None:
        self.trial, self.declared = trial, declared
        self.causes: list[Cause] = []
        self.cuts: list[WrongCut] = []
        self.skipped: list[NotChecked] = []
        self.layout = Layout(trial.natural, trial.size)
        self.misplaced: list[evidence.Misplaced] = []
        wants_gradients = trial.lab.grad and any(tensor.requires_grad for tensor in trial.lab.tensors.values())
        self.seeds = gradients.Seeds() if wants_gradients else None

    def run_reference(self) -> Piece:
        trial = self.trial
        rows = examples.per_replica_rows(trial.inputs, trial.dim, trial.replicas)
        trial.one_row_of([path for path in rows if path not in trial.natural])
        trial.run_reference(seed_gradient=self.seeds and self.seeds.for_whole)
        # With one sample to a replica such an input looks like per-sample data, until it is broadcast into an output.
        outputs = (
            [
                shape_of(t)
                for t in trees.tensors(trial.whole.output, "").values()
                if t.numel() == t.unique().numel() * trial.replicas
            ]
            if rows
            else []
        )
        if late := [path for path in rows if path in trial.natural and shape_of(trial.scattered[path]) in outputs]:
            trial.one_row_of([*trial.per_replica, *late])
            trial.run_reference(seed_gradient=self.seeds and self.seeds.for_whole)
        if trial.whole.failure and trial.per_replica:
            trial.one_row_of([])
            trial.run_reference(seed_gradient=self.seeds and self.seeds.for_whole)
        return trial.whole

    def run(self, call: Call) -> Evidence:
        trial = self.trial
        self.base = self.attempt = trial.scatter(seed_gradient=self._replica_seeds(trial.rows_in, trial.size))
        self._first_reference = trial.reference
        self._undo_replica_effects()
        if not self._settled():
            self._explain()
        self._note_declared_axes()
        self._add_misplaced()
        self.causes += self.misplaced
        self.causes += state.lost_writes(trial, self.attempt)
        self._compare_gradients()
        return self._evidence(call)

    def _change(self, rerun_reference: bool = False, **switches: Any) -> Attempt:
        """Flip switches for all later runs, repeat the present attempt, and return the one before."""
        self.trial.setup = replace(self.trial.setup, **switches)
        if rerun_reference:
            self.trial.run_reference()
        before, self.attempt = self.attempt, self.trial.again(self.attempt)
        return before

    def _undo_replica_effects(self) -> None:
        trial = self.trial
        if not self.attempt.run.pieces:
            return
        if trial.lab.autocast not in (None, torch.float16) and not trial.setup.callers_autocast:
            before = self._change(callers_autocast=True)
            if [piece.dtypes for piece in before.run.pieces] != [piece.dtypes for piece in self.attempt.run.pieces]:
                self.causes.append(evidence.AutocastChange(str(trial.lab.autocast), str(torch.float16)))
        readers = [piece for piece in self.attempt.run.pieces if piece.parameter_reads]
        if readers and not trial.setup.own_parameters:
            before = self._change(own_parameters=True)
            if not trial.same_outcome(before.run.pieces, self.attempt.run.pieces):
                reader = next((piece for piece in readers if piece.failure), readers[0])
                self.causes.append(evidence.ParametersRead(reader.parameter_reads[-1], reader.failure))
        if (self.attempt.run.changes or self.attempt.run.writes) and not trial.setup.own_state:
            before = self._change(own_state=True)
            self.causes += state.shared_writes(trial, before.run, self.attempt.run)
        self._fix_norm_statistics()

    def _fix_norm_statistics(self) -> None:
        trial, pieces = self.trial, self.attempt.run.pieces
        whole = trial.whole.norms
        if not whole or any(isinstance(cause, evidence.ChunkNorm) for cause in self.causes):
            return
        seen = [(key, call) for piece in pieces for key, call in piece.norms.items() if key in whole]
        # Where the channels change with the batch, samples were folded into them, and statistics are per sample.
        per_sample = {key for key, call in seen if call.channels != whole[key].channels}
        per_chunk = [(key, call) for key, call in seen if key not in per_sample and call.values < whole[key].values]
        if per_chunk:
            first = per_chunk[0][0]
            fewest = min(call.values for key, call in per_chunk if key == first)
            layers = len({key for key, _ in per_chunk})
            self._norm = evidence.ChunkNorm(first[0], layers, fewest, whole[first].values)
            single = [
                index
                for index, piece in enumerate(pieces)
                if piece.failure and piece.norms and list(piece.norms.values())[-1].values == 1
            ]
            for index in single[:1]:
                spot, failure = list(pieces[index].norms)[-1][0], pieces[index].failure
                self.causes.append(
                    evidence.Departure("squeeze", spot, index, len(self.attempt.rows[index]), failure=failure)
                )
            self.causes.append(self._norm)
        if trial.setup.norm_statistics is None and (per_chunk or not self._settled()):
            self._change(rerun_reference=True, norm_statistics=dict.fromkeys(whole.keys() - per_sample))

    def _settled(self) -> bool:
        """Whether the chunks were right, so that at most the gather is at fault."""
        attempt = self.attempt
        doubtful = [o for o in attempt.measured if o.axis is None and o.relation not in ("equal", "items", "same")]
        scalars = all(map(batch_axes.is_scalar, doubtful))
        return attempt.fit[0] >= 2 and scalars and not self._drops_rows()

    def _drops_rows(self) -> bool:
        trial, chunks = self.trial, self.attempt.run.chunks
        if not self.attempt.by_scatter or trial.lab.target.own_scatter:
            return False
        given = [chunk.tensors() for chunk in chunks]
        return any(
            sum(found[path].numel() for found in given if path in found) < tensor.numel()
            for path, tensor in trial.scattered.items()
            if path not in trial.per_replica
        )

    def _explain(self) -> None:
        trial = self.trial
        if packed := batch_axes.packed_inputs(trial.inputs):
            self._add_cuts(packed, self.attempt)
            self.layout = Layout({}, 0, "unknown")
            self.attempt = replace(self.attempt, outputs=[])
            return
        if self.attempt.fit[0] in (0, 1) and self._is_rounding():
            return
        self._check_replica_itself()
        if self._settled() or (trial.aligned and self._check_squeeze()):
            return
        self._mark_mixing()
        independent = trial.samples_are_independent(self.attempt) if trial.aligned and self._is_wrong() else None
        if self._needs_search(independent) and self._find_layout():
            self._undo_replica_effects()
            if self._settled() or self._check_squeeze():
                return
            self._mark_mixing()
            independent = trial.samples_are_independent(self.attempt) if self._is_wrong() else None
        if self._is_wrong():
            self._add_departures(independent)

    def _is_wrong(self) -> bool:
        run = self.attempt.run
        return any(piece.failure for piece in run.pieces) or any(
            o.relation == "different" for o in self.attempt.outputs
        )

    def _draws_at_random(self) -> bool:
        return self.trial.whole.drew_random

    def _mark_mixing(self) -> None:
        if not self._draws_at_random():
            departures.mark_mixed_reductions(self.trial, self.attempt)

    def _is_rounding(self) -> bool:
        """Measure what rounding alone does to the outputs, and allow for that."""
        trial = self.trial
        if trial.whole.dtypes & _HALF:
            setup = trial.setup
            statistics = setup.norm_statistics and dict.fromkeys(setup.norm_statistics)
            if not trial.lab.whole(trial.reference_inputs, replace(setup, widened=True, norm_statistics=None)).failure:
                self._change(rerun_reference=True, widened=True, norm_statistics=statistics)
                if self._settled():
                    return True
        shaken = trial.lab.whole(trial.reference_inputs, replace(trial.setup, jitter=2 * trial.precision.rounding))
        before, after = (trees.tensors(output, "output") for output in (trial.whole.output, shaken.output))
        for path in before.keys() & after.keys():
            if shape_of(before[path]) == shape_of(after[path]):
                trial.noise[path] = gap(after[path], before[path], trial.tolerance)
        attempt = self.attempt
        self.attempt = trial.measure(attempt.run, attempt.size, attempt.rows, attempt.axes, attempt.by_scatter)
        for old, new in zip(attempt.outputs, self.attempt.outputs, strict=True):
            if old.relation != new.relation and trial.noise[new.path].outliers > before[new.path].numel() / 2:
                if trial.noise[new.path].largest > 0.1:
                    self._skip(f"the values of {new.path}", "they change as much from run to run on one device")
        return self._settled()

    def _check_replica_itself(self) -> None:
        trial = self.trial
        if not self._is_wrong() or not (found := departures.only_in_replica(trial, self.attempt)):
            return
        self._add_misplaced()
        if found.failure and trial.lab.backing.type != "cpu" and not trial.again(self.attempt, bare=True).run.crashed:
            self._skip("devices inside replicas", f"forward cannot run on a virtual GPU ({found.failure.error})")
        elif not self.misplaced and not any(isinstance(cause, evidence.StateWrite) for cause in self.causes):
            self.causes.append(found)
        self._change(no_replicas=True)

    def _check_squeeze(self) -> bool:
        """True if chunks of one sample were the only trouble."""
        trial, attempt = self.trial, self.attempt
        if not self._is_wrong() or not (found := departures.squeezed(trial, attempt)):
            return False
        self.causes.append(found)
        self._add_misplaced()
        count = max(attempt.size // 2, 1) if attempt.size < 2 * trial.replicas else trial.replicas
        rows = [range(attempt.size * at // count, attempt.size * (at + 1) // count) for at in range(count)]
        self.attempt = trial.cut(attempt.axes, attempt.size, rows)
        self._undo_replica_effects()
        return self._settled()

    def _needs_search(self, independent: bool | None) -> bool:
        attempt = self.attempt
        if self.trial.lab.target.own_scatter or self._settled():
            return False
        if self.declared or self._drops_rows() or attempt.loses_inputs:
            return True
        plain_losses = attempt.fit[0] == 1 and all(batch_axes.is_scalar(o) for o in attempt.measured if o.axis is None)
        return not independent and not plain_losses

    def _find_layout(self) -> bool:
        """Look for a better cut than scatter's, and go on with it. True if there is one."""
        trial, base = self.trial, self.attempt
        broken = base.fit[0] < 0 or self._drops_rows()
        rival = replace(base, size=base.size + 1) if self._drops_rows() else base
        layout = batch_axes.search(trial, rival, self.declared)
        if layout is None and self.declared:
            layout = next(batch_axes.candidates(trial.reference_inputs, trial.dim, self.declared), None)
        is_last_resort = layout is None
        layout = layout or (batch_axes.by_size(trial) if broken or self._is_wrong() else None)
        if layout is None and broken and trial.natural and not any(piece.failure for piece in base.run.pieces):
            layout = self.layout
        cuts = batch_axes.wrong_cuts(trial, layout) if layout else []
        if layout is None or not (cuts or base.loses_inputs):
            return False
        self.layout = layout
        self._add_cuts(cuts, base)
        if not any(cut.kind == "unsplit" for cut in cuts):
            self._add_misplaced()
        self.attempt = trial.cut(layout.axes, layout.size)
        if is_last_resort and cuts and self._is_wrong():
            self._skip(
                "the rest of forward", f"no way was found to split {cuts[0].path} so that it runs as on one device"
            )
            self.attempt = replace(self.attempt, outputs=[], run=replace(self.attempt.run, pieces=[]))
        return True

    def _add_cuts(self, cuts: list[WrongCut], base: Attempt) -> None:
        spot = departures.fault_spot(self.trial, base)
        trace = self.trial.whole_trace().trace
        for cut in cuts:
            users = (n for n in (trace.nodes if trace else ()) if any(trees.is_within(s, cut.path) for s in n.sources))
            first_use = next((node.spot for node in users), spot)
            own = first_use if cut.kind in ("unsplit", "packed") or not spot.location else spot
            self.cuts.append(replace(cut, spot=own, source="declared" if cut.path in self.declared else cut.source))

    def _add_departures(self, independent: bool | None) -> None:
        trial, attempt = self.trial, self.attempt
        same_shapes = all(
            o.axis is not None or o.whole in o.parts for o in attempt.outputs if o.relation == "different"
        )
        if self._draws_at_random() and independent is not False and same_shapes and not attempt.run.crashed:
            shown = "; samples were found not to affect each other" if independent else ""
            self._skip(
                "the outputs' values", f"forward draws random numbers that cannot be matched across chunks{shown}"
            )
            kept = [replace(o, relation="unknown") if o.relation == "different" else o for o in attempt.outputs]
            self.attempt = replace(attempt, outputs=kept)
            return
        self.causes += departures.departures(trial, attempt, independent)
        if not independent and self.layout.source == "measured":
            self.layout = replace(self.layout, source="guessed")

    def _note_declared_axes(self) -> None:
        if self.declared and not self.cuts:
            self.layout = replace(self.layout, axes={**self.layout.axes, **self.declared})

    def _add_misplaced(self) -> None:
        if not any(cut.kind == "packed" for cut in self.cuts):
            self.misplaced += [found for piece in self.attempt.run.pieces for found in piece.misplaced]

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append(NotChecked(what, reason))

    def _replica_seeds(self, rows_in: Callable[[Any], int], size: int) -> gradients.Seed | None:
        return self.seeds and self.seeds.for_replicas(lambda piece: rows_in(piece.inputs) / max(size, 1))

    def _compare_gradients(self) -> None:
        trial, attempt, seeds = self.trial, self.attempt, self.seeds
        if seeds is None or not seeds.whole:
            return
        single, split, counts = self._first_reference, attempt.run, [len(rows) for rows in attempt.rows]
        outputs = {output.path: output for output in attempt.outputs}
        summed = {path for path, output in outputs.items() if output.relation == "sum"}
        retry = gradients.Seeds(summed=summed)
        retry.skipped = {p for p in seeds.whole if p not in outputs or not retry.holds_for(outputs[p], counts)}
        if len(retry.skipped) == len(seeds.whole):
            self._skip("gradients", "they can be compared only through outputs that match")
            return
        if retry.skipped:
            self._skip(f"gradients through {', '.join(sorted(retry.skipped))}", "its value does not match")
        if retry.skipped or summed or attempt.run is not self.base.run or trial.lab.target.own_scatter:
            single = trial.lab.whole(trial.reference_inputs, replace(trial.setup, seed_gradient=retry.for_whole))
            weights = iter(count / sum(counts) for count in counts)
            by_piece: dict[int, float] = {}
            shares = retry.for_replicas(
                lambda piece: by_piece.get(id(piece)) or by_piece.setdefault(id(piece), next(weights))
            )
            split = trial.again(attempt, seed_gradient=shares).run
        if error := single.pieces[0].backward_error:
            self._skip("gradients", f"backward fails on one device too ({error})")
            return
        tolerance = trial.precision.gradient_tolerance
        self.causes += gradients.gaps(single, split, tolerance, complete=not retry.skipped)

    def _evidence(self, call: Call) -> Evidence:
        trial, base, attempt, layout = self.trial, self.base, self.attempt, self.layout
        inputs: dict[str, tuple[int | None, AxisSource]] = {}
        for path in trial.inputs.tensors():
            axis = layout.axes.get(path)
            source = "declared" if path in self.declared else layout.source
            if trial.lab.target.own_scatter and axis is None:
                source = "unknown"
            inputs[path] = (
                (axis, source) if isinstance(axis, int) else (None, "absent" if source == "measured" else source)
            )
        outputs = {output.path: _output_axis(output) for output in attempt.measured}
        chunks = [chunk.shapes() for chunk in base.run.chunks]
        call = replace(
            call,
            inputs=survey.input_records(trial.inputs, chunks, inputs),
            outputs=survey.output_records(base.slots, outputs),
        )
        placed = [
            departures.with_spot(trial, attempt, o) if _may_be_reported(o, trial.dim) else o for o in attempt.outputs
        ]
        return Evidence(
            call,
            rows=tuple(map(len, attempt.rows)),
            outputs=tuple(placed),
            failure=base.run.failure,
            cuts=tuple(self.cuts),
            causes=tuple(self.causes),
            fix=fixes.tried(trial, attempt, base, bool(self.cuts), self.causes),
            per_replica_inputs=tuple(trial.per_replica),
            own_scatter=trial.lab.target.own_scatter,
            own_gather=trial.lab.target.own_gather,
            compared=True,
            not_checked=tuple(self.skipped),
        )


def _output_axis(output: Output) -> tuple[int | None, AxisSource]:
    if output.relation == "different":
        return output.axis, "unknown" if output.axis is None else "guessed"
    return output.axis, "absent" if output.axis is None else "measured"


def _may_be_reported(output: Output, dim: int) -> bool:
    if output.relation in ("equal", "different") or (output.relation == "joined" and output.axis == dim):
        return any(part and part.on_host for part in output.parts)
    is_plain_container = len(set(output.parts)) == 1 and output.parts[0] == output.whole
    return not (is_plain_container and output.whole and output.whole.kind in ("dict", "sequence", "none"))
