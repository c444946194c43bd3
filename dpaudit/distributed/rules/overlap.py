"""Decides whether the ranks' samples have more in common than chance explains."""

import math
from collections import Counter
from dataclasses import dataclass

from dpaudit.core import tolerances
from dpaudit.distributed.alignment import first
from dpaudit.report.records import Severity

Samples = dict[int, list[int]]  # each rank's indices or row digests


@dataclass(frozen=True)
class Overlap:
    """The ranks that share samples, and how many of all ``distinct`` samples are ``shared``."""

    ranks: tuple[int, ...]
    shared: int
    distinct: int
    identical: bool = False
    severity: Severity = "error"


def overlap_of(samples: Samples) -> Overlap | None:
    """Return what the ranks share, by chance or not, or None if they share nothing."""
    holders = Counter(key for keys in samples.values() for key in set(keys))
    ranks = tuple(rank for rank, keys in samples.items() if any(holders[key] > 1 for key in keys))
    if not ranks:
        return None
    length = min(len(samples[rank]) for rank in ranks)
    orders = {tuple(samples[rank][:length]) for rank in ranks}
    # The same order is no accident, unless so few values are in it that it says little.
    surprise = sum(times * math.log2(length / times) for times in Counter(next(iter(orders))).values())
    identical = len(orders) == 1 and surprise >= 2 * tolerances.BEYOND_CHANCE_BITS
    return Overlap(ranks, sum(times > 1 for times in holders.values()), len(holders), identical)


def row_overlap(samples: Samples, batch_size: int, ended: bool) -> Overlap | None:
    """Return the overlap of samples that are known by value only, if it is a fault.

    Equal rows may be distinct samples, so they count only if the ranks share more than each repeats itself.
    """
    overlap = overlap_of(samples)
    if overlap is None or overlap.identical:
        return overlap
    if len({len(rows) for rows in samples.values()}) == 1:  # the last batch may have been filled up with early rows
        early = {rank: rows[:-batch_size] for rank, rows in samples.items()}
        tails = {row for rows in samples.values() for row in rows[-batch_size:]}
        if not overlap_of(early) and first(samples)[0] in tails:
            return None
    if beyond_chance(samples):
        return overlap
    suspect = max(tolerances.SUSPECT_OVERLAP_SAMPLES, overlap.distinct / tolerances.SUSPECT_OVERLAP_ONE_IN)
    if ended and overlap.shared >= suspect and not repeats_within(samples):
        return Overlap(overlap.ranks, overlap.shared, overlap.distinct, severity="warning")
    return None


def repeats_within(samples: Samples) -> int:
    """Return the number of pairs of equal samples that lie on the same rank."""
    return sum(math.comb(times, 2) for keys in samples.values() for times in Counter(keys).values())


def beyond_chance(samples: Samples) -> bool:
    """Return whether some rank matches the others far more often than the ranks match themselves."""
    rate = repeats_within(samples) / max(1, sum(math.comb(len(keys), 2) for keys in samples.values()))
    everyone = Counter(key for keys in samples.values() for key in keys)
    total = everyone.total()
    for keys in samples.values():
        counts = Counter(keys)
        matches = sum(times * (everyone[key] - times) for key, times in counts.items())
        shared = sum(everyone[key] > times for key, times in counts.items())
        by_chance = rate * len(keys) * (total - len(keys))
        explained = shared * by_chance / max(matches, 1)  # of the shared samples
        if (
            shared
            >= tolerances.BEYOND_CHANCE_BITS * math.log2(len(samples)) + tolerances.CHANCE_OVERLAP_FACTOR * explained
        ):
            return True
    return False
