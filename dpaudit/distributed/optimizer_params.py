"""Which models each optimizer trains, and the parameters that it trains beside them."""

import weakref
from dataclasses import replace

from torch.optim.optimizer import Optimizer

from dpaudit.core import frames
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.distributed import weight_log
from dpaudit.distributed.evidence import Model, Named, line
from dpaudit.distributed.models import MOST_NAMES, ModelObserver
from dpaudit.observe import creation

MOST_OPTIMIZERS = 16  # whose loose parameters are compared


class Trainee:
    """What one optimizer trains."""

    def __init__(self, optimizer: Optimizer, observers: list[ModelObserver]) -> None:
        self.basis = _basis(optimizer, observers)
        named = {
            f"param_groups[{group}]['params'][{at}]": parameter
            for group, settings in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(settings["params"])
        }
        self.trained = set(map(id, named.values()))
        owned = {observer: {id(one.trained_as) for one in observer.parameters()} for observer in observers}
        self.observers = [observer for observer, parameters in owned.items() if parameters & self.trained]
        self.sharded = any(map(private_dtensor.is_sharded, named.values()))
        wrapped = set().union(*owned.values())
        self.loose = {name: value for name, value in named.items() if id(value) not in wrapped and value.requires_grad}
        self.name = f"the parameters outside DDP of the optimizer at {line(frames.here())}"
        self.steps = 0


def _basis(optimizer: Optimizer, observers: list[ModelObserver]) -> tuple[int, ...]:
    return sum(len(group["params"]) for group in optimizer.param_groups), *map(id, observers)


class Trainees:
    def __init__(self, observers: list[ModelObserver], world: int) -> None:
        self._observers, self._world = observers, world
        self._trainees: weakref.WeakKeyDictionary[Optimizer, Trainee] = weakref.WeakKeyDictionary()
        self._loose: dict[str, tuple[Model, weight_log.WeightLog]] = {}

    def before_step(self, optimizer: Optimizer) -> Trainee:
        trainee = self._trainees.get(optimizer)
        if trainee is None or trainee.basis != _basis(optimizer, self._observers):
            trainee = self._trainees[optimizer] = Trainee(optimizer, self._observers)
        trainee.steps += 1
        for observer in trainee.observers:
            observer.before_step(optimizer)
        everywhere = any(one.facts.kind == "ddp" and len(one.facts.ranks) == self._world for one in self._observers)
        if trainee.loose and everywhere and not trainee.sharded:
            self._sketch_loose(trainee, optimizer)
        return trainee

    def after_step(self, optimizer: Optimizer) -> None:
        for observer in self._observers:
            observer.after_step(optimizer)
        if (trainee := self._trainees.get(optimizer)) and trainee.loose and trainee.steps <= 2:
            for observer in self._observers:
                if observer.facts.kind == "sharded":
                    self._find_replaced(trainee, optimizer, observer)

    def _sketch_loose(self, trainee: Trainee, optimizer: Optimizer) -> None:
        if trainee.name not in self._loose and len(self._loose) < MOST_OPTIMIZERS:
            named = [
                Named(name, creation.created_at(value)) for name, value in list(trainee.loose.items())[:MOST_NAMES]
            ]
            ranks = tuple(range(self._world))
            model = Model(trainee.name, ranks, "loose", stepped_at=frames.here(), unmanaged=tuple(named))
            self._loose[trainee.name] = model, weight_log.WeightLog()
        if trainee.name in self._loose:
            log = self._loose[trainee.name][1]
            if log.before_step(syncs := log.steps + 1) is not None:
                log.add([("", *named) for named in trainee.loose.items()], syncs, 0, optimizer)

    def _find_replaced(self, trainee: Trainee, optimizer: Optimizer, observer: ModelObserver) -> None:
        """Parameters that have gradients and no optimizer, while this one holds others of their shapes without."""
        idle = {tuple(value.shape) for value in trainee.loose.values() if value.grad is None}
        trained = set().union(*(other.trained for other in self._trainees.values()))
        untrained = [
            one.name
            for one in observer.trainable()
            if id(one.trained_as) not in trained and one.trained_as.grad is not None and one.shape in idle
        ]
        replaced = Named(untrained[0], creation.created_at(optimizer) or frames.here()) if untrained else None
        observer.facts = replace(observer.facts, replaced=replaced)

    def evidence(self) -> list[Model]:
        return [replace(model, weights=log.evidence()) for model, log in list(self._loose.values())]
