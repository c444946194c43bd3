"""Names the input at fault where no cut of the example can be run, so that ``batch_axes.py`` finds none.

A batch of graphs cannot be cut along any axis, and a list cannot be shortened if its length is an argument too.
"""

from torch import Tensor

from dpaudit.core import trees
from dpaudit.core.batch import ITEMS, Axis, has_axis, is_list, shape_of
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp.emulator.trace import WEIGHTS
from dpaudit.dp.evidence import WrongCut
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.splits import Layout, Split


def suspected_cuts(experiment: Experiment, split: Split) -> list[WrongCut]:
    """Return the objects and lists that, going by sizes, hold the samples of a split that went wrong."""
    if experiment.emulator.target.custom_scatter:
        return []
    cuts: list[WrongCut] = []
    for path, node in experiment.inputs.nodes():
        tensors = trees.tensors(node, path)
        if isinstance(node, Tensor) or not tensors or any(path.is_within(cut.path) for cut in cuts):
            continue
        if not trees.is_container(node) and path[:-1] in _open_paths(experiment):
            if _object_holds_samples(experiment, set(tensors)):
                cuts.append(WrongCut(path, "unsplit", "guessed", type_name=type(node).__name__))
        elif is_list(node) and _list_holds_samples(experiment, split, path, len(node)):
            cuts.append(WrongCut(path, "items", "guessed", type_name=type(node).__name__))
    return cuts


def guessed_layout(experiment: Experiment, cuts: list[WrongCut]) -> Layout:
    """Return the batch axes that sizes suggest, taking the batch size from the first output if no input gives it."""
    dim, nodes = experiment.dim, dict(experiment.inputs.nodes())

    def lengths(tensors: dict[KeyPath, Tensor]) -> dict[KeyPath, int]:
        return {path: shape_of(tensor)[dim] for path, tensor in tensors.items() if has_axis(tensor, dim)}

    lists: dict[KeyPath, Axis] = {cut.path: ITEMS for cut in cuts if cut.kind == "items"}
    outputs = lengths(trees.tensors(experiment.whole.output, OUTPUT)).values()
    size = next((len(nodes[path]) for path in lists), experiment.size or next(iter(outputs), 0))
    axes = {
        path: dim % nodes[path].dim()
        for path, length in lengths(experiment.inputs.tensors()).items()
        if size and length == size and not any(map(path.is_within, lists))
    }
    return Layout({**lists, **axes}, size, "guessed")


def _open_paths(experiment: Experiment) -> set[tuple[object, ...]]:
    """Return the paths of the containers that scatter looks into."""
    paths: set[tuple[object, ...]] = {("args",), ("kwargs",)}
    for path, node in experiment.inputs.nodes():
        if trees.is_container(node) and path[:-1] in paths:
            paths.add(path)
    return paths


def _object_holds_samples(experiment: Experiment, tensors: set[KeyPath]) -> bool:
    """Return whether forward computes a row for each sample from these tensors alone, or has no other input."""
    nodes = (node for node in experiment.whole_trace().nodes if set() < node.sources - {WEIGHTS} <= tensors)
    if experiment.lead_input is None:
        return any(nodes)
    return any(node.parents and node.sketch and node.sketch.shape[:1] == (experiment.size,) for node in nodes)


def _list_holds_samples(experiment: Experiment, split: Split, path: KeyPath, length: int) -> bool:
    """Return whether a list has one entry per sample, and scatter cuts inside the entries.

    Then the entries are alike but for their lengths, and every replica returns a row for each. Where a replica raises,
    or returns only a loss, entries of different lengths must do as evidence.
    """
    dim = experiment.dim
    inside = {place: tensor for place, tensor in experiment.scattered.items() if place.is_within(path)}
    first = next(iter(inside), None)
    if first is None:
        return False
    entries = [inside.get(KeyPath((*path, index, *first[len(path) + 1 :]))) for index in range(length)]
    alike = [entry for entry in entries if entry is not None and has_axis(entry, dim)]
    if len(alike) < length or len({(entry.dtype, entry.transpose(0, dim).shape[1:]) for entry in alike}) > 1:
        return False
    shaped = [output for output in split.outputs if output.whole and output.whole.shape]
    if not shaped:
        return type(dict(experiment.inputs.nodes())[path]) is list and len({entry.shape for entry in alike}) > 1
    return any(
        output.whole and (output.whole.shape or ())[dim:][:1] == (length,) and set(output.parts) == {output.whole}
        for output in shaped
    )
