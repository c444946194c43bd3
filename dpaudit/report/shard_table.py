"""What is said of a sharded model's parameters, in the terminal and on the page alike."""

from dpaudit.report import wording
from dpaudit.report.records import WHOLE, Call, Mesh, TensorRecord

HEADERS = ("parameter", "shape", "placement", "per rank")


def title(call: Call) -> str:
    if (mesh := call.mesh) is None:
        return f"Shards of {call.model}, from rank {call.rank} on"
    return f"Shards of {call.model}, on {_extent(mesh)}"


def _extent(mesh: Mesh) -> str:
    ranks = f"{'rank' if len(mesh.ranks) == 1 else 'ranks'} {wording.listing(sorted(mesh.ranks))}"
    if len(mesh.shape) < 2:
        return ranks
    sizes = [f"{axis} {size}" for axis, size in zip(mesh.axes, mesh.shape, strict=False)] or map(str, mesh.shape)
    return f"a {' x '.join(sizes)} mesh of {ranks}"


def rows(call: Call) -> list[list[str]]:
    return [[one.path, wording.shape(one.shape), one.placement, wording.chunks(one.chunks)] for one in call.parameters]


def remarks(call: Call) -> list[str]:
    is_spread = call.mesh is None or len(call.mesh.ranks) > 1
    whole = [one.path for one in call.parameters if one.placement == WHOLE and is_spread]
    empty = [one.path for one in call.parameters if _has_empty_shards(one)]
    kinds = ("left whole on every rank", whole), ("empty on some ranks", empty)
    return [f"{words}: {wording.listing(paths)}" for words, paths in kinds if paths]


def _has_empty_shards(record: TensorRecord) -> bool:
    return 0 not in (record.shape or (0,)) and any(chunk is not None and 0 in chunk for chunk in record.chunks)
