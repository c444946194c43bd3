"""Carries evidence between ranks through the rendezvous store, and never through a process group.

Each rank overwrites two keys of its own: its evidence, and a heartbeat that says which version that is. No call here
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
class Heartbeat:
    """A small record that a rank rewrites often, to show that it is alive and which evidence it has published."""

    beat: int = 0
    version: int = 0
    answered: int = 0  # the latest request for fresh evidence that the rank has met
    ended: bool = False
    leaving: bool = False  # it needs the store no longer


@dataclass
class Peer:
    """What this rank knows of another: its latest heartbeat, when that changed, and the evidence fetched."""

    heard: float = field(default_factory=time.monotonic)
    heartbeat: Heartbeat = Heartbeat()
    version: int = 0
    evidence: Rank | None = None

    def silence(self) -> float:
        """Return the seconds since the rank's heartbeat last changed; 0 once it has ended."""
        return 0.0 if self.heartbeat.ended else time.monotonic() - self.heard


def _encode(record: Any) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


def packed(evidence: Rank) -> bytes:
    """Return the evidence as compressed JSON."""
    return zlib.compress(_encode(evidence), 1)


def _until_failure(method: Callable[..., None]) -> Callable[..., None]:
    """Make a method record the store's error in ``failure``, and do nothing after one.

    The store goes when its host dies. The audit then carries on with the evidence at hand.
    """

    @wraps(method)
    def call(self: "Exchange", *args: Any, **kwargs: Any) -> None:
        if not self.failure:
            try:
                method(self, *args, **kwargs)
            except RuntimeError as error:
                self.failure = wording.error(error)

    return call


class Exchange:
    """One rank's connection to the store. Once the store has failed, its methods do nothing."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.peers = {other: Peer() for other in range(world_size) if other != rank}
        self.heartbeat = Heartbeat()
        self.requests = 0  # for fresh evidence, by all ranks so far
        self.failure = ""
        self._rank = rank
        self._store: Any = None
        self._attempts: Any = None
        self._evidence = b""
        self._created: set[int] = set()

    @_until_failure
    def connect(self, store: Any) -> None:
        """Open this job's part of the store."""
        if isinstance(store, dist.TCPStore):
            # A client serves one call at a time, so the user's calls could hold up ours, or ours theirs.
            use_libuv = store.libuvBackend  # type: ignore[attr-defined]
            store = dist.TCPStore(
                store.host, store.port, timeout=STORE_TIMEOUT, wait_for_workers=False, use_libuv=use_libuv
            )
        place = getattr(store, "port", None) or getattr(store, "path", None), len(self.peers)
        _jobs[place] += 1
        self._attempts = dist.PrefixStore(f"dpaudit/{_jobs[place]}", store)
        self._enter_attempt()

    def _enter_attempt(self) -> None:
        """Agree with the other ranks on the number of this elastic restart, and use its keys.

        A store outlives restarts, which each node counts in its own way. A rank that finds its place taken opens the
        next attempt, and any that came before it follow at their next beat.
        """
        while True:
            self._attempt = self._attempts.add("attempt", 0)
            if self._attempts.add(f"{self._attempt}/places/{self._rank}", 1) == 1:
                break
            self._attempts.compare_set("attempt", str(self._attempt), str(self._attempt + 1))
        self._store = dist.PrefixStore(str(self._attempt), self._attempts)
        self._created.clear()
        self.peers.update({rank: Peer() for rank in self.peers})
        self.heartbeat = replace(self.heartbeat, answered=0)
        if self._evidence:
            self._store.set(f"evidence/{self._rank}", self._evidence)

    def disconnect(self) -> None:
        self._store = self._attempts = None

    @_until_failure
    def publish(self, evidence: Rank) -> None:
        """Write this rank's evidence, and announce it in the heartbeat."""
        self._evidence = packed(evidence)
        self._store.set(f"evidence/{self._rank}", self._evidence)
        self.beat(version=self.heartbeat.version + 1, answered=self.requests, ended=evidence.status != "running")

    @_until_failure
    def beat(self, *, ask: bool = False, **news: Any) -> None:
        """Write the heartbeat with the fields in ``news``, and read the number of requests for fresh evidence.

        With ``ask``, add a request. On return, everything written before has reached the store.
        """
        if self._attempts.add("attempt", 0) != self._attempt:
            self._enter_attempt()
        self.heartbeat = replace(self.heartbeat, beat=self.heartbeat.beat + 1, **news)
        self._store.set(f"pulse/{self._rank}", _encode(self.heartbeat))
        self.requests = self._store.add("requests", int(ask))

    @_until_failure
    def listen(self, ranks: Iterable[int]) -> None:
        """Read these ranks' heartbeats."""
        keys = {rank: f"pulse/{rank}" for rank in ranks}
        for rank in keys.keys() - self._created:  # reading a key that does not exist would wait for it
            self._store.compare_set(keys[rank], "", "{}")
            self._created.add(rank)
            self.peers[rank].heard = time.monotonic()
        for rank, text in zip(keys, self._store.multi_get(list(keys.values())) if keys else (), strict=True):
            peer, heartbeat = self.peers[rank], Heartbeat(**json.loads(text))
            if heartbeat != peer.heartbeat:
                peer.heartbeat, peer.heard = heartbeat, time.monotonic()

    @_until_failure
    def fetch(self) -> None:
        """Read the evidence that the heartbeats have announced."""
        for rank, peer in self.peers.items():
            if peer.version != peer.heartbeat.version:
                text = zlib.decompress(self._store.get(f"evidence/{rank}"))
                peer.version, peer.evidence = peer.heartbeat.version, decode(Rank, json.loads(text), f"rank {rank}")
