"""Carries evidence between ranks through the rendezvous store, and never through a process group.

Each rank overwrites two keys of its own: its evidence, and a pulse that says which version that is. No call here
waits for another rank. Only one thread of a process uses an Exchange.
"""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import wraps
from typing import Any

import torch.distributed as dist

from dpaudit.distributed.evidence import Rank
from dpaudit.report import wording
from dpaudit.report.decoding import decode

STORE_TIMEOUT = timedelta(seconds=5)

_jobs: Counter[object] = Counter()  # that this process has audited, by store and size


@dataclass(frozen=True)
class Pulse:
    beat: int = 0
    version: int = 0
    answered: int = 0  # the latest request for fresh evidence that the rank has met
    ended: bool = False
    leaving: bool = False  # it needs the store no longer


@dataclass
class Peer:
    heard: float = field(default_factory=time.monotonic)
    pulse: Pulse = Pulse()
    version: int = 0
    evidence: Rank | None = None

    def silence(self) -> float:
        return 0.0 if self.pulse.ended else time.monotonic() - self.heard


def _encode(record: Any) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


def packed(evidence: Rank) -> bytes:
    return zlib.compress(_encode(evidence), 1)


def _until_failure(method: Callable[..., None]) -> Callable[..., None]:
    """The store goes when its host dies. The audit then carries on with the evidence at hand."""

    @wraps(method)
    def call(self: "Exchange", *args: Any, **kwargs: Any) -> None:
        if not self.failure:
            try:
                method(self, *args, **kwargs)
            except RuntimeError as error:
                self.failure = wording.error(error)

    return call


class Exchange:
    def __init__(self, rank: int, world: int) -> None:
        self.peers = {other: Peer() for other in range(world) if other != rank}
        self.pulse = Pulse()
        self.requests = 0  # for fresh evidence, by all ranks so far
        self.failure = ""
        self._rank = rank
        self._store: Any = None
        self._attempts: Any = None
        self._evidence = b""
        self._created: set[int] = set()

    @_until_failure
    def connect(self, store: Any) -> None:
        if isinstance(store, dist.TCPStore):
            # A client serves one call at a time, so the user's calls could hold up ours, or ours theirs.
            store = dist.TCPStore(store.host, store.port, timeout=STORE_TIMEOUT, wait_for_workers=False)
        place = getattr(store, "port", None) or getattr(store, "path", None), len(self.peers)
        _jobs[place] += 1
        self._attempts = dist.PrefixStore(f"dpaudit/{_jobs[place]}", store)
        self._enter_attempt()

    def _enter_attempt(self) -> None:
        """A store outlives elastic restarts, which each node counts in its own way, so the ranks must agree.

        One that finds its place taken opens the next attempt, and any that came before it follow at their next beat.
        """
        while True:
            self._attempt = self._attempts.add("attempt", 0)
            if self._attempts.add(f"{self._attempt}/places/{self._rank}", 1) == 1:
                break
            self._attempts.compare_set("attempt", str(self._attempt), str(self._attempt + 1))
        self._store = dist.PrefixStore(str(self._attempt), self._attempts)
        self._created.clear()
        self.peers.update({rank: Peer() for rank in self.peers})
        self.pulse = replace(self.pulse, answered=0)
        if self._evidence:
            self._store.set(f"evidence/{self._rank}", self._evidence)

    def disconnect(self) -> None:
        self._store = self._attempts = None

    @_until_failure
    def publish(self, evidence: Rank) -> None:
        self._evidence = packed(evidence)
        self._store.set(f"evidence/{self._rank}", self._evidence)
        self.beat(version=self.pulse.version + 1, answered=self.requests, ended=evidence.status != "running")

    @_until_failure
    def beat(self, *, ask: bool = False, **news: Any) -> None:
        """Show that this rank is alive, and learn of requests. On return, everything written before has landed."""
        if self._attempts.add("attempt", 0) != self._attempt:
            self._enter_attempt()
        self.pulse = replace(self.pulse, beat=self.pulse.beat + 1, **news)
        self._store.set(f"pulse/{self._rank}", _encode(self.pulse))
        self.requests = self._store.add("requests", int(ask))

    @_until_failure
    def listen(self, ranks: Iterable[int]) -> None:
        keys = {rank: f"pulse/{rank}" for rank in ranks}
        for rank in keys.keys() - self._created:  # reading a key that does not exist would wait for it
            self._store.compare_set(keys[rank], "", "{}")
            self._created.add(rank)
            self.peers[rank].heard = time.monotonic()
        for rank, text in zip(keys, self._store.multi_get(list(keys.values())) if keys else (), strict=True):
            peer, pulse = self.peers[rank], Pulse(**json.loads(text))
            if pulse != peer.pulse:
                peer.pulse, peer.heard = pulse, time.monotonic()

    @_until_failure
    def fetch(self) -> None:
        """Read the evidence that the pulses have announced."""
        for rank, peer in self.peers.items():
            if peer.version != peer.pulse.version:
                text = zlib.decompress(self._store.get(f"evidence/{rank}"))
                peer.version, peer.evidence = peer.pulse.version, decode(Rank, json.loads(text), f"rank {rank}")
