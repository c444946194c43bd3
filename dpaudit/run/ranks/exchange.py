"""Carries evidence between ranks through the rendezvous store, and never through a process group.

Each rank overwrites two keys of its own: its evidence, and a pulse that says which version that is. No call here
waits for another rank. Only one thread of a process uses an Exchange.
"""

import json
import os
import time
import zlib
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dpaudit.render.json_format import decode
from dpaudit.rules.ranks.evidence import Rank

STORE_TIMEOUT = timedelta(seconds=5)


@dataclass(frozen=True)
class Pulse:
    beat: int = 0  # 0: that rank has not begun
    version: int = 0
    ended: bool = False
    leaving: bool = False  # it needs the store no longer
    answered: int = 0  # the latest request for fresh evidence that it has met


@dataclass
class Peer:
    heard: float
    pulse: Pulse = Pulse()
    version: int = 0
    evidence: Rank | None = None

    def silence(self) -> float:
        return 0.0 if self.pulse.ended else time.monotonic() - self.heard


def _encode(record: Any) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


class Exchange:
    def __init__(self, store: Any, rank: int, world: int) -> None:
        if isinstance(store, dist.TCPStore):
            # A client serves one call at a time, so the user's own could be held up by ours, or ours by theirs.
            self._server = store
            store = dist.TCPStore(store.host, store.port, timeout=STORE_TIMEOUT, wait_for_workers=False)
        attempt = f"dpaudit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._store = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/jobs/{rank}', 1)}", store)
        self._rank = rank
        self._created: set[int] = set()
        self.pulse = Pulse()
        self.sent = 0  # bytes
        self.peers = {other: Peer(time.monotonic()) for other in range(world) if other != rank}

    def publish(self, evidence: Rank, **news: Any) -> None:
        self._set("evidence", zlib.compress(_encode(evidence), 1))
        self.beat(version=self.pulse.version + 1, ended=evidence.status != "running", **news)

    def beat(self, **news: Any) -> None:
        self.pulse = replace(self.pulse, beat=self.pulse.beat + 1, **news)
        self._set("pulse", _encode(self.pulse))

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(f"{key}/{self._rank}", value)  # type: ignore[arg-type]
        self.sent += len(value)

    def requests(self, more: int = 0) -> int:
        """How often fresh evidence has been asked for. The round trip also shows that earlier writes have landed."""
        return self._store.add("requests", more)

    def listen(self, ranks: list[int]) -> None:
        for rank in set(ranks) - self._created:  # reading a key that does not exist would wait for it
            self._store.compare_set(f"pulse/{rank}", "", "{}")
            self._created.add(rank)
        texts = self._store.multi_get([f"pulse/{rank}" for rank in ranks]) if ranks else []
        for rank, text in zip(ranks, texts, strict=True):
            peer, pulse = self.peers[rank], Pulse(**json.loads(text))
            if pulse != peer.pulse:
                peer.pulse, peer.heard = pulse, time.monotonic()

    def fetch(self) -> bool:
        """Read the evidence that is new since the last time, and say whether there was any."""
        stale = {rank: peer for rank, peer in self.peers.items() if peer.version != peer.pulse.version}
        for rank, peer in stale.items():
            text = zlib.decompress(self._store.get(f"evidence/{rank}"))
            peer.version, peer.evidence = peer.pulse.version, decode(Rank, json.loads(text), f"rank {rank}")
        return bool(stale)
