"""Sends the same gradient back through the whole batch and through the replicas, and compares what arrives."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dpaudit import wording
from dpaudit.measure.split.closeness import dense
from dpaudit.measure.split.inquiry import Inquiry
from dpaudit.measure.split.relations import joining_axis
from dpaudit.rules.split.evidence import GradientGap, Output, Spot
from dpaudit.run.lab.runs import Piece, Run

Seed = Callable[[str, Tensor, Piece], Tensor | None]

_NOISE_MARGIN = 8
_ZERO = 1e-2  # a gradient this far below the largest may be pure rounding, as that of an attention key's bias is


class Seeds:
    """A random gradient for each output, and each replica's share of it.

    The shares must be known before the outputs are compared, so they follow from shapes: a slice, or for an output of
    the one-device shape a weight. Whether that was right is decided afterwards.
    """

    def __init__(self, skipped: Collection[str] = (), summed: Collection[str] = ()) -> None:
        self.skipped, self.summed = skipped, summed
        self.whole: dict[str, Tensor] = {}

    def for_whole(self, path: str, output: Tensor, piece: Piece) -> Tensor | None:
        if path in self.skipped or output.layout != torch.strided or output.is_nested:
            return None
        generator = torch.Generator(output.device).manual_seed(len(self.whole))
        self.whole[path] = (
            torch.empty_like(output).normal_(generator=generator) if output.dim() else torch.ones_like(output)
        )
        return self.whole[path]

    def for_replicas(self, weights: Callable[[Piece], float]) -> Seed:
        offsets: Counter[str] = Counter()

        def share(path: str, output: Tensor, piece: Piece) -> Tensor | None:
            seed = self.whole.get(path)
            if seed is None or seed.dim() != output.dim():
                return None
            differing = [axis for axis in range(seed.dim()) if seed.shape[axis] != output.shape[axis]]
            if not differing:
                return (seed * (1 if path in self.summed else weights(piece))).to(output)
            axis, start = differing[0], offsets[path]
            offsets[path] += output.shape[axis]
            if len(differing) > 1 or offsets[path] > seed.shape[axis]:
                return None
            return seed.narrow(axis, start, output.shape[axis]).to(output)

        return share


def compare(inquiry: Inquiry, first: Seeds, reference: Run) -> None:
    """``first`` were sent through ``reference`` and the base attempt. Where that guess held, nothing runs again."""
    trial, attempt = inquiry.trial, inquiry.attempt
    if not first.whole:
        return
    counts, outputs = [len(rows) for rows in attempt.rows], {output.path: output for output in attempt.outputs}
    summed = {path for path, output in outputs.items() if output.relation == "sum"}
    skipped = {path for path in first.whole if path not in outputs or not _has_shares(outputs[path], counts)}
    if len(skipped) == len(first.whole):
        inquiry.skip("gradients", "they can be compared only through outputs that match")
        return
    if skipped:
        inquiry.skip(f"gradients through {wording.listing(sorted(skipped), 3)}", "the values do not match")
    split, seeds = attempt.run, first
    if skipped or summed or split is not inquiry.base.run or trial.size != attempt.size:
        seeds = Seeds(skipped, summed)
        reference = trial.lab.whole(trial.reference_inputs, replace(trial.setup, seed_gradient=seeds.for_whole))
        shares = seeds.for_replicas(lambda piece: counts[piece.number] / max(sum(counts), 1))
        split = trial.again(attempt, seed_gradient=shares).run
    if error := reference.pieces[0].backward_error:
        inquiry.skip("gradients", f"backward fails on one device too ({error})")
        return
    tolerance = trial.own_precision.gradient_tolerance
    suspects = (spot for piece in (*split.pieces, *reference.pieces) for spot in piece.backward_suspects)
    spot = next((spot for spot in suspects if spot.location), Spot())
    if error := next((piece.backward_error for piece in split.pieces if piece.backward_error), None):
        inquiry.causes.append(GradientGap((), torch.inf, tolerance, spot, error))
        return
    gaps, zeros = _gaps(reference, split, tolerance)
    if gaps:
        # In an ill-conditioned model, rounding alone moves the gradients.
        shaken = replace(trial.setup, jitter=2 * trial.precision.rounding, seed_gradient=Seeds(skipped).for_whole)
        noise, _ = _gaps(reference, trial.lab.whole(trial.reference_inputs, shaken), tolerance / _NOISE_MARGIN)
        gaps = {name: gap for name, gap in gaps.items() if not gap <= _NOISE_MARGIN * noise.get(name, 0.0)}
        if gaps:
            inquiry.causes.append(GradientGap(tuple(gaps), max(gaps.values()), tolerance, spot))
        else:
            inquiry.skip("gradients", "rounding or chance alone changes them as much")
    if zeros and not skipped:  # otherwise the outputs that were left out may use them
        inquiry.causes.append(GradientGap(tuple(zeros), None))


def _has_shares(output: Output, rows: Sequence[int]) -> bool:
    """Whether ``Seeds`` can give each replica its part of this output's gradient."""
    if output.relation in ("equal", "joined"):
        shapes = [part.shape for part in output.parts if part and part.shape is not None]
        whole = output.whole.shape if output.whole else None
        if whole in shapes:  # with data-dependent sizes one replica may have all the rows, and be taken for a reduction
            return len(rows) == 1
        return whole is not None and joining_axis(shapes, whole) is not None
    return output.relation in ("same", "sum", "weighted") or (output.relation == "mean" and len(set(rows)) == 1)


def _gaps(single: Run, split: Run, tolerance: float) -> tuple[dict[str, float], list[str]]:
    """The relative differences beyond the tolerance, and the parameters that got zeros in place of no gradient."""
    expected = {name: dense(grad) for name, grad in single.gradients.items() if grad is not None and grad.numel()}
    norms = {name: _norm(grad) for name, grad in expected.items()}
    typical = {name: norm / expected[name].numel() ** 0.5 for name, norm in norms.items() if norm < torch.inf}
    floor = _ZERO * max(typical.values(), default=0.0)
    relative, zeros = {}, []
    for name, grad in split.gradients.items():
        if name in typical:
            difference = norms[name] if grad is None else _norm(dense(grad).sub_(expected[name]))
            size = norms[name] + floor * expected[name].numel() ** 0.5 * min(tolerance * 10, 1)
            if not difference <= tolerance * size:
                relative[name] = difference / norms[name] if norms[name] else torch.inf
        elif name not in expected and grad is not None and grad.numel():
            if dense(grad).any():
                relative[name] = torch.inf
            else:
                zeros.append(name)
    return relative, zeros


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))
    if 1e-15 < norm < 1e15 or not tensor.any():
        return norm
    return float(torch.linalg.vector_norm(tensor.abs().double()))  # its squares may have left float32's range
