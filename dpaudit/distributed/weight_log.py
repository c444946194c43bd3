"""Records sketches of the weights, at steps on which all ranks agree without asking each other.

Nobody knows which step is the last, and afterwards the ranks may differ by design: rank 0 often loads the best
checkpoint or averaged weights. So each step leaves a *probe*, a copy of a few elements of a few parameters, which take
turns. The latest of each parameter is sketched as the job ends.
"""

import math
import weakref
import zlib
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

import torch

from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.evidence import Sketch, WeightSketch
from dpaudit.observe import digests
from dpaudit.observe.optimizers import HYPERPARAMETERS, hyperparameters

FIRST_STEPS = 16  # which are all inspected
LONGEST_GAP = 128
SHORTEST_EPOCH = 8  # steps; of shorter epochs, only some end with a sketch
FIRSTS, LATEST = 8, 12  # sketches kept
MAX_NAMES = 128  # more parameters than this are sketched in runs
PROBED_PARAMETERS = 8  # in one step
PROBED_ELEMENTS = 251  # of a parameter; a prime, so that they do not all lie in one column

Copy = tuple[str, str, torch.Tensor]  # a parameter's replica group, name and value


def next_due(step: int) -> int:
    """Return the next inspected step after ``step``: each at first, then ever fewer, down to one in LONGEST_GAP."""
    gap = 1 if step < FIRST_STEPS else min(1 << (step.bit_length() - 2), LONGEST_GAP)
    return (step // gap + 1) * gap


def is_due(step: int) -> bool:
    """Return whether this step is inspected."""
    return next_due(step - 1) == step


class WeightLog:
    """The first and the latest sketches of one model's weights."""

    def __init__(self) -> None:
        self.steps = 0
        self._firsts: list[WeightSketch] = []
        self._latest: deque[WeightSketch] = deque(maxlen=LATEST)
        self._due = self._due_at_epoch_end = self._syncs = self.steps_since_sync = 0
        self._probed: list[Copy] = []
        self._probes: dict[str, Copy] = {}  # the latest of each parameter, since the last sketch
        self._probed_at = 0, 0  # the syncs and the steps at the latest probe
        self._turn = 0
        self.last: tuple[WeightSketch, ...] = ()  # see ``Model.last_weights``

    def before_step(self, syncs: int, ends_epoch: bool = False) -> int | None:
        """Count an optimizer step. If a sketch is due, return the number of steps since the last reduction.

        One is due at an epoch's last step too, since the job may end before the next inspected step.
        """
        self.steps_since_sync = self.steps_since_sync + 1 if syncs == self._syncs and self.steps else 0
        self._syncs = syncs
        self.steps += 1
        if self.steps_since_sync:
            # Later in a job, a second or third optimizer for one reduction is routine.
            is_unusual = syncs < FIRST_STEPS or self.steps_since_sync > 2
            return self.steps_since_sync if is_unusual and is_due(self.steps_since_sync) else None
        if ends_epoch and syncs >= self._due_at_epoch_end:
            self._due_at_epoch_end = syncs + SHORTEST_EPOCH
        elif syncs < self._due:
            return None
        self._due = next_due(syncs)
        return 0

    def add(
        self, copies: Iterable[Copy], syncs: int, steps_since_sync: int, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Sketch the weights now, and probe these from here on."""
        copies = list(copies)
        weights = self._sketch(copies, syncs, steps_since_sync, self.steps - 1 if optimizer else self.steps, optimizer)
        (self._firsts if len(self._firsts) < FIRSTS else self._latest).append(weights)
        self._probed[:], self._probes = copies, {}
        if optimizer is not None:  # with it the parameters are let go, so that the script can free them
            probed = self._probed
            self._optimizer = weakref.ref(optimizer, lambda _: probed.clear())

    def probe(self, syncs: int) -> None:
        """Keep a probe of the weights whose turn it is. This does not wait for the GPU."""
        if self._probed and syncs > max(FIRST_STEPS, self._syncs):  # once for each reduction, before its first step
            turns = math.ceil(len(self._probed) / PROBED_PARAMETERS)
            for group, name, elements in _elements(self._probed[self._turn % turns :: turns]):
                self._probes[name] = f"{group} {syncs}", name, elements  # only probes of the same step compare
            self._probed_at, self._turn = (syncs, self.steps), self._turn + 1

    def release(self) -> None:
        """Let go of the parameters."""
        self._probed.clear()

    def conclude(self, final: Iterable[Copy] = (), writes: int = 0, unfrozen: Iterable[Copy] = ()) -> None:
        """Sketch the latest probes, and the ``final`` weights, which have had so many ``writes`` since.

        Ranks compare those only if nothing shows that they were treated differently after training. The
        ``unfrozen`` weights are compared with them, but have no say in that, since they may differ by a fault.
        """
        if not self._probes:
            return
        (syncs, steps), elements, final = self._probed_at, list(self._probes.values()), list(final)
        self._probes = {}
        self.last = (self._sketch(elements, syncs, 0, steps),)
        if final:
            probe = self._sketch(_elements(_telling(final)), syncs, 0, steps)
            with private_dispatcher.unobserved():
                sizes = [(value.shape, value.dtype) for *_, value in final]
            group = str(zlib.crc32(repr((self.steps, writes, sizes, probe.sketches)).encode()))
            copies = [(group, name, value) for _, name, value in (*final, *unfrozen)]
            self.last += (self._sketch(copies, syncs, 1, self.steps),)

    @staticmethod
    def _sketch(
        copies: list[Copy],
        syncs: int,
        steps_since_sync: int,
        steps: int,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> WeightSketch:
        with private_dispatcher.unobserved():
            parameters = [
                (group, name, value)
                for group, name, value in sorted(copies, key=itemgetter(0))
                if private_tensors.has_readable_values(private_dtensor.local_part(value))
            ]
            pairs = digests.sketches([private_dtensor.local_part(value) for *_, value in parameters])
            gradients = [private_dtensor.local_part(value.grad) for *_, value in parameters if value.grad is not None]
            gradient = (
                numerics.norm(list(filter(private_tensors.has_readable_values, gradients))) if optimizer else None
            )
            settings = _settings(optimizer) if optimizer else ""
        # Neighbours in one replica group share a sketch if there are too many parameters.
        names, length = [name for _, name, _ in parameters], len(parameters) // MAX_NAMES + 1
        runs = []
        for _, indices in groupby(range(len(names)), key=lambda index: parameters[index][0]):
            places = list(indices)
            runs += [slice(start, min(start + length, places[-1] + 1)) for start in places[::length]]
        return WeightSketch(
            syncs,
            steps_since_sync,
            steps,
            tuple(names[run][0] if len(names[run]) == 1 else f"{names[run][0]} to {names[run][-1]}" for run in runs),
            tuple(parameters[run.start][0] for run in runs),
            tuple(joined(pairs[run]) for run in runs),
            gradient,
            settings,
        )

    def evidence(self) -> tuple[WeightSketch, ...]:
        return (*self._firsts, *list(self._latest))


def _telling(copies: list[Copy]) -> list[Copy]:
    """Return the first, the largest and the last of the parameters, which show a change to the whole model."""
    with private_dispatcher.unobserved():
        largest = max(copies, key=lambda copy: copy[2].numel(), default=None)
    return [copy for copy in copies if copy is largest or copy is copies[0] or copy is copies[-1]]


def _elements(copies: list[Copy]) -> list[Copy]:
    """Return a copy of some evenly spaced elements of each parameter that has values now."""
    elements = []
    with private_dispatcher.unobserved():
        for group, name, value in copies:
            local = private_dtensor.local_part(value)
            if private_tensors.has_readable_values(local) and local.numel() and not private_tensors.is_freed(local):
                count = min(local.numel(), PROBED_ELEMENTS)
                elements.append((group, name, torch.as_strided_copy(local, (count,), (local.numel() // count,))))
    return elements


def joined(sketches: list[Sketch]) -> Sketch:
    """Return one sketch for several tensors together."""
    projections, norms = zip(*sketches, strict=True)
    return short(sum(projections)), short(math.hypot(*norms))


def short(value: float) -> float:
    """Round to 8 digits, to keep the evidence small. NaN and infinity become 0."""
    return float(f"{value:.8g}") if math.isfinite(value) else 0.0


def _settings(optimizer: torch.optim.Optimizer) -> str:
    """Describe the first parameter groups, as in ``(lr=0.1, betas=(0.9, 0.999))``. Of zeros, only lr is shown."""
    groups: dict[int, dict[str, list[float]]] = {}
    for (number, key), value in hyperparameters(optimizer).items():
        groups.setdefault(number, {}).setdefault(key.partition("[")[0], []).append(value)

    def setting(name: str, values: list[float]) -> str:
        return f"betas={tuple(values)}" if name == "betas" else f"{name}={values[0]:.6g}"

    def describe(group: dict[str, list[float]]) -> str:
        shown = [name for name in HYPERPARAMETERS if name in group and (name == "lr" or any(group[name]))]
        return ", ".join(setting(name, group[name]) for name in shown)

    return " ".join(f"({text})" for text in dict.fromkeys(map(describe, list(groups.values())[:4])))
