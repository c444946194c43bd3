"""Chooses the fix to suggest for each kind of gap, in the terms of the framework in use. Does not import torch."""

from dpaudit.compare.evidence import Evidence, GradientGap, MetricGap, Origin, Unequal
from dpaudit.report.wording import short_place

_ORIGINS = {
    "values": "this is the first line whose result is not what one device computes",
    "carried": "the first difference from one device is in the state that this line keeps for later batches",
    "accumulated": "this line changes the gradients while they are still being accumulated",
    "race": "the script uses this tensor before the asynchronous collective has finished",
    "scale": "the factor comes in at this line",
    "edit": "when backward ends the ranks' gradients still average to one device's; this line then changes them",
    "norm": "after backward the shards still make up one device's gradient; this line's norm then changes them",
    "term": "this term has a different weight in the loss than on one device",
    "flow": "forward agrees; going back from the loss, the gradient first differs at this line's input",
    "function": "forward agrees; the gradient first differs where it comes out of this backward",
    "hook": "forward agrees; the gradient first differs at the tensor on which this line puts a hook",
    "collective": "forward agrees; this collective has no backward, so the other ranks' losses add no gradient here",
    "parameter": "the gradients of the activations agree, and this line uses the parameter whose gradient does not",
    "backward": "no result on the way to this backward was seen to differ",
}
FOR_PIPELINE = (
    "let a pipeline's stages keep the parameter names of the whole model, and name with --one-device-args the "
    "arguments that train that model in one process"
)
SPLIT_BY_HAND = (
    "the script splits the model or its optimizer between the ranks by hand, and the parts match the whole neither by "
    f"name, value nor position; shard with DTensor or FSDP, or {FOR_PIPELINE}"
)


def about_line(origin: Origin) -> str:
    """Return the note that says why a gradient's finding shows its line."""
    if origin.is_in_framework:
        return "the difference starts in the framework's own loop; this is the last of your lines that the loss passes"
    if not origin.is_traced:
        action = "puts a hook on" if origin.kind == "hook" else "uses"
        return f"this line {action} the parameter that differs most; this step's activations were not compared"
    if origin.ratio is not None:
        return f"this term weighs {origin.ratio:.2f} times as much in the loss as on one device"
    return _ORIGINS[origin.kind]


def _framework(evidence: Evidence) -> str:
    if evidence.libraries & {"lightning", "pytorch_lightning"}:
        return "lightning"
    if "transformers.trainer" in evidence.libraries:
        return "trainer"
    if evidence.ranks == 1:
        return "data_parallel"
    return "accelerate" if "accelerate" in evidence.libraries else "torch"


def _sum_over_ranks(evidence: Evidence) -> str:
    return {
        "lightning": 'self.trainer.strategy.reduce(value, reduce_op="sum")',
        "trainer": 'self.accelerator.reduce(value, "sum")',
        "accelerate": 'accelerator.reduce(value, "sum")',
    }.get(_framework(evidence), "dist.all_reduce(value)")


def for_gradient(gap: GradientGap, evidence: Evidence, only_short: bool) -> str:
    """Return the fix for a gradient that differs."""
    if not only_short and (advice := _for_origin(gap, evidence)):
        return advice
    if evidence.ranks == 1:
        if gap.factor and not only_short:
            return "DataParallel returns one value for each GPU: take the mean of means, and the sum of sums"
        return "return a value for each sample from the model, and reduce those outside DataParallel"
    if only_short:
        return "weigh each rank's loss by its share of the samples, or drop the last batch"
    for_shards = {"cut": _for_cut_gradient, "flat": _for_flat_gradient, None: _for_sharded_gradient}
    if evidence.is_sharded and (advice := for_shards[evidence.sharded_by_hand](gap, evidence)):
        return advice
    if gap.origin.kind == "accumulated":
        return "combine the ranks' gradients, and edit them, only after the last backward of a step"
    if gap.origin.kind == "edit":
        if gap.factor:
            return "sum the gradients over the ranks, and divide them by the world size exactly once"
        return "average the gradients over the ranks first, and clip or edit them afterwards"
    if gap.factor and gap.others:
        return "scale the gradients of all parameters alike: each must end as the mean over the ranks"
    if gap.factor:
        if gap.factor < 1:
            return (
                "DDP averages the gradients already: call backward on this rank's own mean, and reduce only a "
                "detached copy for the log; multiply a summed loss by the world size"
            )
        return "DDP averages the gradients: do not also sum the loss over the ranks, or multiply it by their number"
    if gap.origin.kind in ("backward", "parameter", "flow"):
        return "average every parameter's gradient over the ranks, and pool tensors by a gather that has a backward"
    if gap.origin.is_statistic or gap.origin.kind == "carried":
        return f"take statistics and counts over the global batch: sum their parts with {_sum_over_ranks(evidence)}"
    return (
        "check what this line reads besides each sample and the weights: the other samples of the batch, the rank or "
        "the world size; gather what it needs from the global batch"
    )


def _for_origin(gap: GradientGap, evidence: Evidence) -> str | None:
    """Return the fix if the kind of line says more than the kind of job does."""
    match gap.origin.kind:
        case "term" if _framework(evidence) == "trainer":
            return (
                "normalise all terms of the loss alike: Trainer multiplies a loss that takes num_items_in_batch by the "
                "world size, so divide each term's sum by num_items_in_batch"
            )
        case "term":
            return "normalise all terms of the loss alike: make each a mean over this device's samples"
        case "function":
            return "let backward undo what forward does across the ranks: sum a gathered tensor's gradient over them"
        case "hook":
            return "a hook sees only this device's gradient, before the average: edit gradients after backward"
        case "race":
            return "call wait() on what the collective returns before the tensor is used, or leave out async_op=True"
        case "collective":
            return "use the collective of the same name in torch.distributed.nn.functional, which has a backward"
        case "flow" if evidence.ranks > 1 and not evidence.is_tensor_parallel:
            return "pass tensors between the ranks by collectives that have a backward, as in torch.distributed.nn"
        case "parameter" if gap.factor and evidence.ranks > 1 and not evidence.is_tensor_parallel:
            return f"nothing averages this gradient as the others are: divide it by {gap.factor:.3g} before the step"
    return None


def _for_cut_gradient(gap: GradientGap, evidence: Evidence) -> str:
    if gap.origin.kind in ("norm", "edit"):
        return (
            "edit each part by the whole's figures: all_reduce the squares of a norm, counting what is replicated once"
        )
    if gap.origin.kind == "values":
        return (
            "a rank has only its part of the features or the vocabulary here: combine the results by all_reduce, "
            "add a bias after that, and give each rank its share of every block of a fused layer"
        )
    return (
        "all_reduce the gradient of a column-parallel layer's input, and pass that of a row-parallel layer's output on "
        "as it is; average gradients over the data-parallel ranks only"
    )


def _for_flat_gradient(gap: GradientGap, evidence: Evidence) -> str | None:
    if gap.origin.kind in ("norm", "edit"):
        return "give each shard its part of the mean gradient over all ranks, and clip it by the norm of all shards"
    if gap.factor and not gap.others:
        return (
            "each shard must get the mean of the ranks' gradients; DeepSpeed averages them, and over accumulation too"
        )
    return None


def _for_sharded_gradient(gap: GradientGap, evidence: Evidence) -> str | None:
    if gap.origin.kind == "norm":
        return (
            "a shard's norm is not the gradient's: use clip_grad_norm_ on the DTensors, FSDP1's model.clip_grad_norm_, "
            "or all_reduce the squares, counting what is replicated once"
        )
    if gap.origin.kind == "edit":
        return "FSDP averages the gradients already, and partial ones need a sum; clip or scale shards by global norms"
    if gap.factor and not gap.others:
        return (
            "if FSDP averages the gradients, as it does by default, call backward on this rank's own mean; if they are "
            "summed, as with set_gradient_divide_factor(1), divide this rank's sum by the count of the global batch"
        )
    if not evidence.is_tensor_parallel:
        return None
    if gap.origin.kind == "values":
        return (
            "a rank has only its part of the features or the sequence here: gather it, keep it a DTensor with "
            "use_local_output=False, or split a fused layer's weight so that each rank gets whole heads and pairs"
        )
    return (
        "a gradient is left partial: sum it over the tensor-parallel axis, by to_local(grad_placements=[Partial()]); "
        "and tie shared weights again after parallelize_module"
    )


def for_update(evidence: Evidence) -> str:
    """Return the fix for an update that differs although the gradients and settings are equal."""
    if evidence.is_regrouped:
        return for_trained(evidence)
    if evidence.is_sharded:
        return (
            "an optimizer sees only shards, and FSDP1 flattens them: take norms of whole tensors, choose parameter "
            "groups by name and not by shape, and restore the state with set_optimizer_state_dict"
        )
    return "give every rank the same optimizer and optimizer state, also after a checkpoint is loaded"


def for_trained(evidence: Evidence) -> str:
    """Return the fix for parameters that only one run trains."""
    if evidence.is_sharded:
        return "sharding replaces parameters, and FSDP1 flattens them: tie weights afterwards, and choose them by name"
    return "choose and freeze parameters before the model is wrapped: a wrapper changes their names"


def for_state(evidence: Evidence) -> str:
    """Return the fix for state that is changed otherwise outside the optimizer."""
    if evidence.is_sharded:
        return (
            "compute it from the global batch and from whole tensors, not from this rank's: all_reduce statistics, use "
            "full_tensor() or summon_full_params, and save and load with torch.distributed.checkpoint"
        )
    if evidence.ranks == 1:
        return "update it outside DataParallel, from the gathered outputs"
    return f"update it from the global batch: sum the ranks' parts with {_sum_over_ranks(evidence)} first"


def for_schedule(evidence: Evidence, has_other_pace: bool) -> str:
    """Return the fix for a schedule that differs; with ``has_other_pace``, it was stepped more or less often."""
    if has_other_pace and _framework(evidence) == "accelerate":
        return (
            "a prepared scheduler steps once for each process: multiply its warm-up and total steps by "
            "accelerator.num_processes, or leave it out of prepare()"
        )
    if has_other_pace:
        return "step the scheduler once for each optimizer step, however many devices there are"
    if _framework(evidence) == "lightning":
        return "size the schedule by self.trainer.estimated_stepping_batches"
    return "size the schedule by the sharded loader's length, and drive it only by metrics that all ranks share"


def for_metric(gap: MetricGap, evidence: Evidence) -> str:
    """Return the fix for a metric that differs."""
    if _framework(evidence) == "torch" and gap.pooled_at:
        return (
            "sum the totals and the counts over the ranks, or gather the predictions, and compute it afterwards; if "
            f"{short_place(gap.pooled_at)} is meant to, check the order of what it combines, and the divisor"
        )
    return {
        "lightning": "self.log(..., sync_dist=True) averages the ranks' values, which is right for a mean; for any "
        "other metric, use torchmetrics or self.all_gather the predictions",
        "trainer": "compute it in compute_metrics, which is given all the ranks' predictions",
        "accelerate": "compute it from accelerator.gather_for_metrics((predictions, labels))",
        "data_parallel": "compute it from the gathered outputs, and weigh any value for each GPU by its samples",
    }.get(_framework(evidence), "sum the totals and the counts with dist.all_reduce, and divide afterwards")


def for_unequal(reason: Unequal) -> str:
    """Return what would let the two runs do the same work."""
    if reason is Unequal.NOT_FINITE:
        return "look for weights that were never initialised, or lower the learning rate"
    if reason is Unequal.OVERFLOW:
        return "to compare those too, start with a lower loss scale"
    if reason is Unequal.FUSED_LAYER:
        return "to compare that step too, draw the whole weight and keep this rank's slice of each block"
    if reason is Unequal.RANDOM_DRAWS:
        return "draw for each sample with torch's generators, or switch that randomness off for the comparison"
    return (
        "give one device the global batch size, or the same padding, with the script's arguments or --one-device-args"
    )
