"""Where the reference stands on the tape, which all its parts share."""

from collections.abc import Hashable

from dpaudit.compare.events.rng import Token
from dpaudit.compare.events.tape import Event, Reader
from dpaudit.compare.evidence import Evidence
from dpaudit.compare.folder import PIPELINED, Folder
from dpaudit.compare.reference.row_order import Rows


class Feed:
    def __init__(self, folder: Folder, deals: bool) -> None:
        """If it ``deals``, the script accumulates more batches on one device, and gets the ranks' one after another."""
        self.tape = Reader(folder)
        self.evidence = Evidence()
        self.deals = deals
        self.rows = Rows()  # of the latest batch
        self.groups: dict[int, list[int]] = {}  # the ranks that share a part of it, by the first of them
        self.is_loaded = False  # a loader gives the training batches
        self.is_short = False
        self.is_shortened = False  # the latest pass, by --quick
        self._folder = folder
        self.backwards = 0  # in this window
        self.moment = 0  # goes on with each batch to train on, backward pass and step
        self.position: int | None = None  # in the loader that it trains from
        self.epoch = self.samples = 0  # the passes over that loader, and the samples so far in this one
        self.token: Token | None = None  # as the latest batch came
        self.reads_its_own = True  # the samples that it evaluates, which may then be others than the ranks'
        self.evaluates_by_chance = False
        self.unequal = ""  # why this window's step may differ by right

    @property
    def step(self) -> int:
        return self.tape.number + 1

    @property
    def is_pipelined(self) -> bool:
        return self._folder.has(PIPELINED)

    @property
    def expected_backwards(self) -> int:
        counts = [window.backwards for window in self.tape.windows]
        return sum(counts) if self.deals else max(counts)

    @property
    def dealt_rank(self) -> int | None:
        """The rank whose batch the reference is working on, if it takes them in turn."""
        is_training = self.deals and self.backwards < self.expected_backwards
        return self.backwards % self.tape.world if is_training else None

    def take(self, key: Hashable) -> list[Event]:
        return self.tape.take(key, self.dealt_rank)

    def advance(self) -> None:
        self.backwards, self.unequal, self.is_short = 0, "", False
        self.reads_its_own, self.evaluates_by_chance = True, False
        self.moment += 1
        self.tape.advance()
