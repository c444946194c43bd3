"""Runs a model once, compares every operation across devices, and tests whether open choices reach its output."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.ops.evidence import Difference, Fault, OpSite
from dpaudit.ops.replay import explanations, repro
from dpaudit.ops.replay.gaps import coarsest_eps, first_gap, relative_tolerance
from dpaudit.ops.replay.model_call import ModelCall, graph_leaves
from dpaudit.ops.replay.op_call import NamedTensors, OpCall, Outcome, Side, cotangent
from dpaudit.ops.replay.replay import Replay
from dpaudit.ops.rules.differences import is_fault
from dpaudit.report import wording
from dpaudit.report.records import NotChecked
from dpaudit.sandbox.collectives import CollectiveCalled, collectives_refused

MAX_DIFFERENCES = 1000
MAX_RERUNS = 8
MAX_REPROS = 8


@dataclass
class Comparison:
    """``prepare`` makes a sandbox for each call of the model."""

    model: object
    prepare: Callable[[], ModelCall]
    gpu: Side | None
    repro_folder: Path | None = None

    faults: list[Fault] = field(default_factory=list)
    skipped: dict[NotChecked, None] = field(default_factory=dict)
    outputs: dict[KeyPath, torch.Tensor] = field(default_factory=dict)
    error: Exception | None = None  # that no finding explains

    def __post_init__(self) -> None:
        self._found: dict[tuple[str, OpSite], Difference] = {}
        self._op_calls: dict[str, tuple[tuple[str, OpSite], OpCall]] = {}  # the first fault of each operation
        self._host_draws: list[tuple[OpSite, torch.Tensor]] = []
        self._numbers: NamedTensors = {}
        self._explained: str | None = None  # the text of an exception that a difference accounts for
        self._on_gpu = self._ran_backward = False

    @property
    def differences(self) -> list[Difference]:
        return list(self._found.values())

    def run(self) -> None:
        self.prepare().run(self._replay)
        open_choices = [
            key for key, found in self._found.items() if key[0] in ("order", "cast") and not key[1].backward
        ]
        for key in open_choices[:MAX_RERUNS] if self._numbers else ():
            self._found[key] = replace(self._found[key], reaches_output=self._reaches_output(key[1]))
        for key, op_call in self._op_calls.values() if self.repro_folder else ():
            self._save(key, op_call)

    def _replay(self, call: ModelCall) -> None:
        replay = Replay(self.model, self._observe, call.writes)
        with replay.running():
            self._forward_and_backward(call, replay)
        self.faults = replay.faults
        self.skipped |= replay.skipped | dict.fromkeys(call.not_restored())

    def _forward_and_backward(self, call: ModelCall, replay: Replay) -> None:
        forward_done = False
        try:
            output = call()
            forward_done = True
            self.outputs = trees.tensors(output, OUTPUT)
            self._numbers = _numbers_in(output)
            self._note_host_draws()
            starts = [
                tensor for tensor in self.outputs.values() if tensor.requires_grad and private_tensors.is_dense(tensor)
            ]
            if not self._ran_backward and (leaves := graph_leaves(starts)):
                with private_modes.no_dispatch_modes():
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

    def _observe(self, op_call: OpCall, own: Outcome) -> None:
        self._ran_backward |= op_call.op_site.backward
        if op_call.gpu and not self._on_gpu:
            self._on_gpu = True
            self._forget_host()
        if isinstance(own, Exception) and self.gpu is None and explanations.lacks_kernel(own):
            self._add(
                Difference("cpu-lacks", op_call.op_site, op_call.operands(), None, wording.error(own), compared=False),
                op_call,
            )
            self._explained = str(own)
        elif self.gpu is None:
            return
        elif isinstance(own, dict) and explanations.is_random(op_call):
            if op_call.gpu is None and op_call.arguments.get("generator") is not None:
                self._host_draws += [(op_call.op_site, drawn) for drawn in own.values()]
            else:
                self._add(Difference("random", op_call.op_site), op_call)
        else:
            try:
                found = explanations.judge(op_call, own, self.gpu)
            except explanations.Incomparable as reason:
                self._skip(op_call.op_site.op, str(reason))
                return
            if found:
                self._add(found, op_call)
                self._explained = str(own) if isinstance(own, Exception) else self._explained

    def _forget_host(self) -> None:
        """The model runs on the GPU, so what it did on the host until now it would do there on any machine."""
        self._found.clear()
        self._op_calls.clear()
        self._host_draws.clear()

    def _note_host_draws(self) -> None:
        """Drawing from a CPU generator is how one gets equal noise on both devices, so it is only worth a remark
        where the numbers drawn are themselves the result."""
        for op_site, drawn in self._host_draws:
            if any(
                drawn.data_ptr() == output.data_ptr()
                for output in self.outputs.values()
                if private_tensors.is_dense(output)
            ):
                self._found["random", op_site] = Difference("random", op_site)

    def _add(self, found: Difference, op_call: OpCall) -> None:
        if (key := (found.explanation, found.op_site)) not in self._found and len(self._found) < MAX_DIFFERENCES:
            self._found[key] = found
            if self.repro_folder and is_fault(found) and found.compared and len(self._op_calls) < MAX_REPROS:
                self._op_calls.setdefault(op_call.name, (key, op_call.frozen()))

    def _skip(self, what: str, reason: str) -> None:
        self.skipped[NotChecked(what, reason)] = None

    def _save(self, key: tuple[str, OpSite], op_call: OpCall) -> None:
        assert self.repro_folder
        try:
            self._found[key] = replace(
                self._found[key], repro=str(repro.save(op_call, self._found[key].gap, self.repro_folder))
            )
        except (OSError, RuntimeError) as error:  # torch.save raises the latter
            self._skip(f"a script that reproduces {op_call.op_site.op}", f"saving failed with {wording.error(error)}")

    def _reaches_output(self, op_site: OpSite) -> bool | None:
        """Run forward again, with the other device's results put in at this place."""

        def swap(op_call: OpCall, own: Outcome) -> None:
            if op_call.op_site == op_site and isinstance(own, dict) and self.gpu:
                other = op_call.run(explanations.other_side(op_call, self.gpu))
                for name, result in other.items() if isinstance(other, dict) else ():
                    own[name].copy_(result)

        def swapped_in(call: ModelCall) -> NamedTensors | None:
            with collectives_refused(), Replay(self.model, swap, call.writes).running():
                try:
                    return _numbers_in(call())
                except Exception:
                    return None

        try:
            if (numbers := self.prepare().run(swapped_in)) is None:
                return True
        except CollectiveCalled:
            return None
        relative = relative_tolerance(coarsest_eps(self._numbers.values()))
        return numbers.keys() != self._numbers.keys() or first_gap(self._numbers, numbers, relative) is not None


def _numbers_in(output: Any) -> NamedTensors:
    with private_dispatcher.unobserved():
        return {
            str(path): node.detach().to("cpu", copy=True) if torch.is_tensor(node) else torch.tensor(node, device="cpu")
            for path, node in trees.walk(output, OUTPUT)
            if isinstance(node, int | float)
            or (torch.is_tensor(node) and private_tensors.is_dense(node) and not node.is_meta)
        }


def _caused_by(error: BaseException | None, text: str | None) -> bool:
    """By text, since TorchScript and many libraries wrap an exception in one of their own."""
    while text and error is not None:
        if text in str(error):
            return True
        error = error.__context__
    return False
