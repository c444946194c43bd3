"""Runs a model once, compares every operation across devices, and tests whether open choices reach its output."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dpaudit import wording
from dpaudit.measure.devices import verdict as verdict
from dpaudit.measure.devices.gaps import coarsest_eps, first_gap, relative_tolerance
from dpaudit.records import NotChecked
from dpaudit.rules.devices.differences import is_fault
from dpaudit.rules.devices.evidence import Difference, Fault, Place
from dpaudit.run import trees
from dpaudit.run.lab.collectives import CollectiveCalled, collectives_refused
from dpaudit.run.ops import repro
from dpaudit.run.ops.isolation import graph_leaves
from dpaudit.run.ops.replay import Replay
from dpaudit.run.ops.steps import Outcome, Results, Side, Step, cotangent
from dpaudit.run.torch_private import common, ops

MAX_DIFFERENCES = 1000
MAX_RERUNS = 8
MAX_REPROS = 8

Call = Callable[[], Any]


@dataclass
class Comparison:
    """``prepare`` opens a block in which to call the model, and after which everything is as it was."""

    model: object
    prepare: Callable[[], AbstractContextManager[Call]]
    gpu: Side | None
    repro_folder: Path | None = None

    faults: list[Fault] = field(default_factory=list)
    skipped: dict[NotChecked, None] = field(default_factory=dict)
    outputs: Results = field(default_factory=dict)
    error: Exception | None = None  # that no finding explains

    def __post_init__(self) -> None:
        self._found: dict[tuple[str, Place], Difference] = {}
        self._steps: dict[str, tuple[tuple[str, Place], Step]] = {}  # the first fault of each operation
        self._host_draws: list[tuple[Place, torch.Tensor]] = []
        self._numbers: Results = {}
        self._explained: str | None = None  # the text of an exception that a difference accounts for
        self._on_gpu = self._ran_backward = False

    @property
    def differences(self) -> list[Difference]:
        return list(self._found.values())

    def run(self) -> None:
        with self.prepare() as call:
            replay = Replay(self.model, self._observe)
            with replay.running():
                self._forward_and_backward(call, replay)
        self.faults = replay.faults
        self.skipped |= replay.skipped
        open_choices = [
            key for key, found in self._found.items() if key[0] in ("order", "cast") and not key[1].backward
        ]
        for key in open_choices[:MAX_RERUNS] if self._numbers else ():
            self._found[key] = replace(self._found[key], reaches_output=self._reaches_output(key[1]))
        for key, step in self._steps.values() if self.repro_folder else ():
            self._save(key, step)

    def _forward_and_backward(self, call: Call, replay: Replay) -> None:
        forward_done = False
        try:
            output = call()
            forward_done = True
            self.outputs = trees.tensors(output, "output")
            self._numbers = _numbers_in(output)
            self._note_host_draws()
            starts = [tensor for tensor in self.outputs.values() if tensor.requires_grad and ops.is_dense(tensor)]
            if not self._ran_backward and (leaves := graph_leaves(starts)):
                with common.no_dispatch_modes():
                    gradients = list(map(cotangent, starts))
                # The graph is retained since part of it may be the caller's.
                torch.autograd.grad(starts, leaves, gradients, allow_unused=True, retain_graph=True)
        except Exception as error:
            explained = _caused_by(error, self._explained) or _caused_by(error, replay.refusal)
            if forward_done or explained:
                what = "the rest of the backward pass" if forward_done else "the rest of the run"
                self._skip(what, "it stops at the finding above" if explained else f"it raised {wording.error(error)}")
            else:
                self.error = error

    def _observe(self, step: Step, own: Outcome) -> None:
        self._ran_backward |= step.place.backward
        if step.gpu and not self._on_gpu:
            self._on_gpu = True
            self._forget_host()
        if isinstance(own, Exception) and self.gpu is None and verdict.lacks_kernel(own):
            self._add(
                Difference("cpu-lacks", step.place, step.operands(), None, wording.error(own), compared=False), step
            )
            self._explained = str(own)
        elif self.gpu is None:
            return
        elif isinstance(own, dict) and verdict.is_random(step):
            if step.gpu is None and step.arguments.get("generator") is not None:
                self._host_draws += [(step.place, drawn) for drawn in own.values()]
            else:
                self._add(Difference("random", step.place), step)
        else:
            try:
                found = verdict.judge(step, own, self.gpu)
            except verdict.Incomparable as reason:
                self._skip(step.place.op, str(reason))
                return
            if found:
                self._add(found, step)
                self._explained = str(own) if isinstance(own, Exception) else self._explained

    def _forget_host(self) -> None:
        """The model runs on the GPU, so what it did on the host until now it would do there on any machine."""
        self._found.clear()
        self._steps.clear()
        self._host_draws.clear()

    def _note_host_draws(self) -> None:
        """Drawing from a CPU generator is how one gets equal noise on both devices, so it is only worth a remark
        where the numbers drawn are themselves the result."""
        for place, drawn in self._host_draws:
            if any(drawn.data_ptr() == output.data_ptr() for output in self.outputs.values() if ops.is_dense(output)):
                self._found["random", place] = Difference("random", place)

    def _add(self, found: Difference, step: Step) -> None:
        if (key := (found.explanation, found.place)) not in self._found and len(self._found) < MAX_DIFFERENCES:
            self._found[key] = found
            if self.repro_folder and is_fault(found) and found.compared and len(self._steps) < MAX_REPROS:
                self._steps.setdefault(step.name, (key, step.frozen()))

    def _skip(self, what: str, reason: str) -> None:
        self.skipped[NotChecked(what, reason)] = None

    def _save(self, key: tuple[str, Place], step: Step) -> None:
        assert self.repro_folder
        try:
            self._found[key] = replace(
                self._found[key], repro=str(repro.save(step, self._found[key].gap, self.repro_folder))
            )
        except (OSError, RuntimeError) as error:  # torch.save raises the latter
            self._skip(f"a script that reproduces {step.place.op}", f"saving failed with {wording.error(error)}")

    def _reaches_output(self, place: Place) -> bool | None:
        """Run forward again, with the other device's results put in at this place."""

        def swap(step: Step, own: Outcome) -> None:
            if step.place == place and isinstance(own, dict) and self.gpu:
                other = step.run(verdict.other_side(step, self.gpu))
                for name, result in other.items() if isinstance(other, dict) else ():
                    own[name].copy_(result)

        with self.prepare() as call, collectives_refused(), Replay(self.model, swap).running():
            try:
                numbers = _numbers_in(call())
            except CollectiveCalled:
                return None
            except Exception:
                return True
        relative = relative_tolerance(coarsest_eps(self._numbers.values()))
        return numbers.keys() != self._numbers.keys() or first_gap(self._numbers, numbers, relative) is not None


def _numbers_in(output: Any) -> Results:
    with ops.unobserved(), common.no_function_modes():
        return {
            path: node.detach().to("cpu", copy=True) if torch.is_tensor(node) else torch.tensor(node, device="cpu")
            for path, node in trees.walk(output, "output")
            if isinstance(node, int | float) or (torch.is_tensor(node) and ops.is_dense(node) and not node.is_meta)
        }


def _caused_by(error: BaseException | None, text: str | None) -> bool:
    """By text, since TorchScript and many libraries wrap an exception in one of their own."""
    while text and error is not None:
        if text in str(error):
            return True
        error = error.__context__
    return False
