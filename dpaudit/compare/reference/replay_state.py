"""Where the reference stands on the tape, and what it knows of its latest batch."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from dpaudit.compare.events.rng import RngDigest
from dpaudit.compare.events.tape import Event, Reader
from dpaudit.compare.evidence import Unequal
from dpaudit.compare.folder import PIPELINED, Folder
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.compare.reference.undeclared_shards import UndeclaredShards


@dataclass(frozen=True)
class BatchState:
    """What is known of the reference's latest batch. Whoever makes a batch returns the next state with it."""

    layout: BatchLayout = field(default_factory=BatchLayout)
    groups: Mapping[int, list[int]] = field(default_factory=dict)  # ranks with the same samples, by the first of them
    rng_digest: RngDigest | None = None  # as the batch came
    is_shortened: bool = False  # --quick has shortened its pass
    is_padded: bool = False  # to a larger shape than on some rank
    reads_own_samples: bool = True  # what the reference evaluates may be other samples than the ranks'

    # Of the batches for training.
    from_loader: bool = False  # a DataLoader gives them
    is_enlarged: bool = False  # some were larger than the script asked for
    is_short: bool = False  # one in this window was smaller than usual
    position: int | None = None  # the batches so far in this epoch
    samples: int = 0  # the samples so far in this epoch
    epoch: int = 0


class ReplayState:
    """The reference's place on the tape.

    Only ``Reference`` and its ``Feed`` change it. The batch makers and the checks read it, take their events from the
    tape, and return what they have learnt.
    """

    def __init__(self, folder: Folder, accumulates: bool) -> None:
        self.folder = folder
        self.tape = Reader(folder)
        self.accumulates = accumulates  # the ranks' batches are fed as accumulation steps, and not concatenated
        self.batch = BatchState()
        self.moment = 0  # a clock that ticks with each training batch, backward pass and optimizer step
        self.earlier_backwards = 0  # those of the windows that have closed
        self.shards = UndeclaredShards(folder)
        self._further_parts = 0  # of the steps so far, each of which has a window of its own

        # Of the current window.
        self.backwards = 0
        self.unequal: frozenset[Unequal] = frozenset()  # the ways in which its training is not the ranks' work
        self.is_evaluation_unequal = False
        self._drawn_unequally_for: BatchLayout | None = None  # the latest batch with unequal draws in an earlier window
        self._inherited: frozenset[Unequal] = frozenset()  # from the window before
        self._last_unequal: frozenset[Unequal] = frozenset()  # all that held for that window

    @property
    def step(self) -> int:
        """The number of the coming optimizer step, from 1."""
        return self.tape.number + 1 - self._further_parts

    @property
    def is_pipelined(self) -> bool:
        """Whether the ranks run the stages of a pipeline."""
        return self.folder.has(PIPELINED)

    @property
    def is_same_batch(self) -> bool:
        """Whether all ranks were given rank 0's batches."""
        return self.folder.copied is not None

    def leaves_alone(self, dataset: Hashable) -> bool:
        """Return whether the reference reads this dataset itself, as it does an evaluation's on the same batch."""
        return self.folder.copied is not None and dataset not in self.folder.copied

    @property
    def expected_backwards(self) -> int:
        """The number of backward passes that the reference should make in this window."""
        counts = [window.backwards for window in self.tape.windows]
        return sum(counts) if self.accumulates else max(counts)

    @property
    def current_rank(self) -> int | None:
        """The rank whose batch the reference is working on, or None if it works on those of all ranks at once."""
        is_in_turn = self.accumulates and self.backwards < self.expected_backwards
        return self.backwards % self.tape.world if is_in_turn else None

    @property
    def why_unequal(self) -> Unequal | None:
        """The reason to report if this window's step differs, or None if the runs did the same work."""
        reasons = self.unequal | self._inherited
        if self._drawn_unequally_for is self.batch.layout:  # a second optimizer may use the first one's forward
            reasons |= {Unequal.RANDOM_DRAWS}
        return next((reason for reason in Unequal if reason in reasons), None)

    def take(self, key: Hashable) -> list[Event]:
        """Use up and return the next event of this key, of each rank whose batch the reference is working on."""
        return self.tape.take(key, self.current_rank)

    def continue_step(self) -> None:
        """Make this window a further part of the last one's step."""
        self._further_parts += 1
        self.unequal |= self._last_unequal

    def advance(self) -> None:
        """Go on to the next window."""
        self._last_unequal = self.unequal | self._inherited
        if Unequal.RANDOM_DRAWS in self.unequal and self.batch.from_loader:
            self._drawn_unequally_for = self.batch.layout
        # A batch may be loaded a step before its use, and state be written from it after the step.
        self._inherited = self.unequal & {Unequal.SHAPES, Unequal.SAMPLES}
        self.earlier_backwards += self.backwards
        self.backwards, self.unequal, self.is_evaluation_unequal = 0, frozenset(), False
        self.batch = replace(self.batch, is_short=False, reads_own_samples=True)
        self.moment += 1
        self.tape.advance()
