"""Second looks at outputs without a batch axis, whose relation to the one-device value one run can give by chance."""

from dataclasses import replace

from dpaudit.core import axis_spec, numerics
from dpaudit.core.paths import OUTPUT
from dpaudit.dp import departures, relations
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import DroppedOutput


def confirm_extrema(audit: AuditState) -> None:
    """Keep "max" or "min" as an output's relation only if it also holds with the samples dealt out another way."""
    experiment, split = audit.experiment, audit.split
    if not split.axes or not any(output.relation in relations.EXTREMA for output in split.outputs):
        return
    dealt = [list(range(first, split.size, len(split.rows))) for first in range(len(split.rows))]
    again = {output.path: output.relation for output in experiment.cut(split.axes, split.size, dealt).outputs}
    counts = [len(rows) for rows in split.rows]
    for index, (slot, output) in enumerate(zip(split.slots, split.outputs, strict=True)):
        if output.relation in relations.EXTREMA and again.get(output.path, output.relation) != output.relation:
            noise = experiment.noise.get(output.path)
            split.outputs[index] = relations.as_mean_or_sum(slot, output, counts, experiment.tolerance, noise)


def find_dropped_outputs(audit: AuditState) -> None:
    """Add a cause for each output that differs between replicas, though ``out_dims`` keeps only replica 0's."""
    experiment, split = audit.experiment, audit.split
    target = experiment.emulator.target
    if not (target.takes_axes and audit.base.run.gathered and split.outputs):
        return
    out_dims = vars(target.wrapper)["out_dims"]
    kept_once = list(axis_spec.without_axis("out_dims", out_dims, audit.base.run.forwards[0].output, OUTPUT))
    dropped = [
        output
        for slot, output in zip(split.slots, split.outputs, strict=True)
        if any(map(output.path.is_within, kept_once)) and output.relation not in ("same", "unknown", "different")
        if not all(numerics.same_values(piece, slot.pieces[0], 0) for piece in slot.pieces[1:])
    ]
    located = departures.with_spots(experiment, split, [replace(output, is_right=False) for output in dropped])
    audit.causes += [DroppedOutput(output) for output in located]
