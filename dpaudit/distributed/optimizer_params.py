"""Works out which models each optimizer trains, and records the "loose" parameters that belong to none."""

import weakref
from dataclasses import replace

from torch.optim.optimizer import Optimizer

from dpaudit.core import frames
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.distributed import weight_log
from dpaudit.distributed.evidence import Model, NamedPart
from dpaudit.distributed.models import MAX_NAMES, ModelObserver
from dpaudit.distributed.phrases import line
from dpaudit.observe import creation
from dpaudit.observe.optimizers import StepParts

MAX_OPTIMIZERS = 16  # whose loose parameters are compared


class OptimizerParams:
    """One optimizer's parameters: the ``observers`` of the models they belong to, and the ``loose`` rest."""

    def __init__(self, optimizer: Optimizer, observers: list[ModelObserver]) -> None:
        self.signature = _signature(optimizer, observers)
        named = {
            f"param_groups[{group}]['params'][{index}]": parameter
            for group, settings in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(settings["params"])
        }
        self.trained = set(map(id, named.values()))
        owned = {observer: {id(parameter.trained_as) for parameter in observer.parameters()} for observer in observers}
        self.observers = [observer for observer, parameters in owned.items() if parameters & self.trained]
        self.sharded = any(map(private_dtensor.is_sharded, named.values()))
        wrapped = set().union(*owned.values())
        self.loose = {name: value for name, value in named.items() if id(value) not in wrapped and value.requires_grad}
        self.has_loose_shards = any(map(private_dtensor.is_sharded, self.loose.values()))
        self.name = f"the extra parameters of the optimizer at {line(frames.here())}"
        self.steps = 0
        self.has_copies = False  # it holds copies of its models' weights, as in ZeRO, and not the weights themselves


def _signature(optimizer: Optimizer, observers: list[ModelObserver]) -> tuple[int, ...]:
    """Return a value that changes when the optimizer gains parameters or the job gains a model."""
    return sum(len(group["params"]) for group in optimizer.param_groups), *map(id, observers)


class OptimizerLog:
    """Passes each optimizer step on to the observers of the models that it trains."""

    def __init__(self, observers: list[ModelObserver], world_size: int) -> None:
        self._observers, self._world = observers, world_size
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, OptimizerParams] = weakref.WeakKeyDictionary()
        self._loose: dict[str, tuple[Model, weight_log.WeightLog]] = {}
        self._parts = StepParts()

    def before_step(self, optimizer: Optimizer) -> OptimizerParams:
        """Tell the models' observers of a step, sketch the loose parameters, and return what it trains."""
        params = self._optimizers.get(optimizer)
        if params is None or params.signature != _signature(optimizer, self._observers):
            params = self._optimizers[optimizer] = OptimizerParams(optimizer, self._observers)
        continues = self._parts.continues(optimizer)
        params.steps += not continues
        if params.loose and not params.observers and params.steps <= 2:
            params.observers = [observer for observer in self._observers if observer.is_copied_in(optimizer)]
            params.has_copies = bool(params.observers)
        for observer in params.observers:
            if params.has_copies and params.steps <= 2:
                observer.note_copies(optimizer)
            if not continues:
                observer.before_step(optimizer)
        everywhere = any(
            model.facts.kind in ("ddp", "sharded") and len(model.facts.ranks) == self._world
            for model in self._observers
        )
        if params.loose and everywhere and not (params.has_copies or params.has_loose_shards):
            self._sketch_loose(params, optimizer)
        return params

    def after_step(self, optimizer: Optimizer) -> None:
        """Tell all observers, and in the first steps look for parameters that sharding has replaced."""
        for observer in self._observers:
            observer.after_step(optimizer)
        if (params := self._optimizers.get(optimizer)) and params.loose and params.steps <= 2 and not params.has_copies:
            for observer in self._observers:
                if observer.facts.kind == "sharded":
                    self._find_replaced(params, optimizer, observer)

    def _sketch_loose(self, params: OptimizerParams, optimizer: Optimizer) -> None:
        if params.name not in self._loose and len(self._loose) < MAX_OPTIMIZERS:
            named = [
                NamedPart(name, creation.created_at(value)) for name, value in list(params.loose.items())[:MAX_NAMES]
            ]
            ranks = tuple(range(self._world))
            model = Model(params.name, ranks, "loose", stepped_at=frames.here(), unmanaged=tuple(named))
            self._loose[params.name] = model, weight_log.WeightLog()
        if params.name in self._loose:
            log = self._loose[params.name][1]
            log.probe(syncs := log.steps + 1)
            if log.before_step(syncs) is not None:
                log.add([("", *named) for named in params.loose.items()], syncs, 0, optimizer)

    def _find_replaced(self, params: OptimizerParams, optimizer: Optimizer, observer: ModelObserver) -> None:
        """Record a parameter that has a gradient and no optimizer, if this one holds an idle one of its shape."""
        idle = {tuple(value.shape) for value in params.loose.values() if value.grad is None}
        trained = set().union(*(other.trained for other in self._optimizers.values()))
        untrained = [
            parameter.name
            for parameter in observer.trainable()
            if id(parameter.trained_as) not in trained
            and parameter.trained_as.grad is not None
            and parameter.shape in idle
        ]
        replaced = NamedPart(untrained[0], creation.created_at(optimizer) or frames.here()) if untrained else None
        observer.facts = replace(observer.facts, replaced=replaced)

    def conclude(self) -> None:
        """Record the last weights of the models and the loose parameters, as the job ends without an error."""
        for observer in self._observers:
            observer.conclude()
        for _, log in self._loose.values():
            log.conclude()

    def evidence(self) -> list[Model]:
        logs = list(self._loose.values())
        return [replace(model, weights=log.evidence(), last_weights=log.last) for model, log in logs]
