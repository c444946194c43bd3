"""The table of a sharded model's parameters, for both the terminal and the page."""

from dpaudit.report import wording
from dpaudit.report.records import WHOLE, Call, Mesh, TensorRecord

HEADERS = ("parameter", "shape", "placement", "per rank")


def title(call: Call) -> str:
    """Return the table's title, which names the model and its mesh."""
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
    """Return the cells under ``HEADERS``, a row for each parameter."""
    return [
        [parameter.path, wording.shape(parameter.shape), parameter.placement, wording.chunks(parameter.chunks)]
        for parameter in call.parameters
    ]


def remarks(call: Call) -> list[str]:
    """Return lines that name the parameters which are not sharded, or are empty on some ranks."""
    is_spread = call.mesh is None or len(call.mesh.ranks) > 1
    whole = [parameter.path for parameter in call.parameters if parameter.placement == WHOLE and is_spread]
    empty = [parameter.path for parameter in call.parameters if _has_empty_shards(parameter)]
    groups = ("left whole on every rank", whole), ("empty on some ranks", empty)
    return [f"{label}: {wording.listing(paths)}" for label, paths in groups if paths]


def _has_empty_shards(record: TensorRecord) -> bool:
    return 0 not in (record.shape or (0,)) and any(chunk is not None and 0 in chunk for chunk in record.chunks)
