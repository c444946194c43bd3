"""The GPUs that ``--card`` names, and the sizes that ``--memory`` takes. Does not import torch."""

import difflib
import re
from dataclasses import dataclass

_MIB, _GIB = 2**20, 2**30
_UNITS = {"k": 2**10, "m": _MIB, "g": _GIB, "t": 2**40}
_SIZE = re.compile(r"(\d+(?:[.,]\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b?|igs?)|(b|bytes))?")
_BRANDS = re.compile(r"nvidia|geforce|tesla|sxm\d?|pcie|hbm\de?|generation|[^a-z0-9]")
_MOST_GIB = 1024  # a bare number up to this counts GiB


@dataclass(frozen=True)
class Card:
    """A model of GPU. Its ``memory`` is what CUDA can hand out, which is less than the size in its name."""

    name: str
    memory: int
    capability: tuple[int, int]


# In order of size. Only the H100's was measured; the others are rounded down from what torch shows in public logs,
# with ECC as it is by default. No such log was found for the 2080 Ti, 3090, 4070, 4080, 5090 and B200.
CARDS = {
    name: Card(name, int(gib * 1024) * _MIB, capability)
    for name, gib, capability in (
        ("rtx-3080", 9.6, (8, 6)),
        ("rtx-2080-ti", 10.5, (7, 5)),
        ("rtx-3060", 11.6, (8, 6)),
        ("rtx-4070", 11.6, (8, 9)),
        ("t4", 14.5, (7, 5)),
        ("rtx-4080", 15.5, (8, 9)),
        ("v100-16gb", 15.7, (7, 0)),
        ("p100", 15.8, (6, 0)),
        ("l4", 21.9, (8, 9)),
        ("a10", 21.9, (8, 6)),
        ("a10g", 21.9, (8, 6)),
        ("rtx-3090", 23.5, (8, 6)),
        ("rtx-4090", 23.5, (8, 9)),
        ("rtx-a5000", 23.5, (8, 6)),
        ("rtx-5090", 31.3, (12, 0)),
        ("v100-32gb", 31.7, (7, 0)),
        ("a100-40gb", 39.3, (8, 0)),
        ("a40", 44.3, (8, 6)),
        ("l40", 44.3, (8, 9)),
        ("l40s", 44.3, (8, 9)),
        ("rtx-a6000", 47.4, (8, 6)),
        ("a100-80gb", 79.1, (8, 0)),
        ("h100", 79.17, (9, 0)),
        ("h100-nvl", 93.0, (9, 0)),
        ("h200", 139.7, (9, 0)),
        ("b200", 178.3, (10, 0)),
    )
}
MEASURED = CARDS["h100"]  # whose kernels are assumed where no card is named


def card_named(text: str) -> Card:
    """Return the card that a name such as ``h100``, ``RTX 4090`` or ``A100-SXM4-40GB`` means, or raise ValueError."""
    wanted = _plain(text)
    for card in CARDS.values():
        name = _plain(card.name)
        with_size = re.fullmatch(rf"{name}(\d+)", wanted)
        if wanted == name or (with_size and 0 <= int(with_size[1]) * _GIB - card.memory < card.memory / 8):
            return card
    if sizes := [name for name in CARDS if name.endswith("gb") and name.partition("-")[0] == wanted]:
        raise ValueError(f"{text!r} comes in several sizes; write {' or '.join(sizes)}")
    nearest = difflib.get_close_matches(text.lower(), CARDS, n=1)
    hint = f"did you mean {nearest[0]}? " if nearest else ""
    raise ValueError(f"unknown card {text!r}; {hint}Give its size with --memory, or choose from {', '.join(CARDS)}")


def _plain(name: str) -> str:
    return re.sub(r"^rtx|(?<=\d\d)gi?b$|(?<=\d\d\d)g$", "", _BRANDS.sub("", name.lower()))


def size_in_bytes(text: str) -> int:
    """Return the bytes in a size such as ``24GB``, ``24 GiB`` or ``24g``, or raise ValueError.

    All three are 24 * 2**30, since GPU memory is sold in binary units.
    """
    if match := _SIZE.fullmatch(text.strip().lower()):
        number = float(re.sub(r",(?=\d{3}$)", "", match[1]).replace(",", "."))
        is_gib = not match[3] and number <= _MOST_GIB
        size = int(number * (_UNITS[match[2]] if match[2] else _GIB if is_gib else 1))
        if _MIB <= size < 2**50:
            return size
    raise ValueError(f"expected the memory of one GPU, such as 24GB or 81559MiB, not {text!r}")
