"""What a process notes about one optimizer step, besides its tensors."""

from dataclasses import dataclass, field

from torch.optim import Optimizer

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import RngDigest
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Origin
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.optimizers import Hyperparameters
from dpaudit.report.records import Location

ParameterGroups = dict[str, int | None]  # each parameter's group in the optimizer; None for a frozen one


@dataclass
class StepFacts:
    """What one process notes during a window. The hooks fill it in, and a rank puts it on the tape."""

    loss: float = 0.0  # the sum of what backward was called on, without a GradScaler's scale
    rounding: float = 0.0  # of the coarsest type that it has computed in
    compression_error: float = 0.0  # the most that rounding adds to the gradients which it sends in half precision
    backward_at: Location | None = None
    sketch: list[float] = field(default_factory=list)  # of the gradients before the script edited them
    squares: dict[str, tuple[float, int]] = field(default_factory=dict)  # the same for shards: their sums and sizes
    norm_at: Location | None = None  # the first line that took a norm of a gradient
    edits: list[Origin] = field(default_factory=list)  # the lines that changed gradients after the last backward
    earlier_edits: list[Origin] = field(default_factory=list)  # between two backward passes
    race: Origin | None = None  # the first asynchronous collective whose tensor was used before it had finished
    rng_digest: RngDigest | None = None  # of the host's generators, if they have been drawn from since the batch came
    trained: tuple[str, ...] = ()  # the names of the optimizer's parameters
    is_sharded: bool = False
    reduction_in_step: str = ""  # the ReduceOp of the first collective that reduces inside the optimizer's step
    continues: bool = False  # it is a further part of the last step, for other parameter groups
    groups: ParameterGroups = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)  # of the tensors of the models that it called
    position: int | None = None  # in the loader that it trains from
    settings: Hyperparameters = field(default_factory=dict)
    given_rate: float = 0.0  # the learning rate that the optimizer was made with
    scheduler_steps: int = 0
    scheduled_at: Location | None = None  # a scheduler's latest step
    scheduler_at: Location | None = None  # its first step, which most take as they are made
    seeded_at: dict[str, Location | None] = field(default_factory=dict)  # the host's generators
    optimizer_at: Location | None = None  # where it was built


def only_makes_state(optimizer: Optimizer, facts: StepFacts, step: int) -> bool:
    """Return whether this step comes before any backward and has no gradient, and so does not count.

    DeepSpeed and a distributed checkpoint take one, to make the optimizer's state.
    """
    if step > 1 or facts.backward_at is not None:
        return False
    with private_dispatcher.unobserved():
        gradients = [value.grad for group in optimizer.param_groups for value in group["params"]]
        found = [private_dtensor.local_part(gradient) for gradient in gradients if gradient is not None]
        return bool(found) and all(private_tensors.has_readable_values(part) and not part.any() for part in found)


def line_of_step(facts: StepFacts) -> Location | None:
    """Return the line of the running optimizer step or, if a trainer makes both it and backward, the optimizer's."""
    return (facts.optimizer_at or here()) if here() == facts.backward_at else here()


def groups_of(optimizer: Optimizer, trained: Tensors) -> ParameterGroups:
    """Return the number of each parameter's group in the optimizer, or None for a frozen one."""
    with private_dispatcher.unobserved():
        numbers = {
            id(parameter): number if parameter.requires_grad or parameter.grad is not None else None
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
    return {name: numbers.get(id(tensor), 0) for name, tensor in trained.items()}
