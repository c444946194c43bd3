"""Runs a model once, compares every operation across devices, and tests if unspecified results reach its output."""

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
    """The comparison of one model call.

    ``prepare`` makes a sandbox for each run, and ``run`` fills the other fields.
    """

    model: object
    prepare: Callable[[], ModelCall]
    gpu: Side | None
    repro_folder: Path | None = None

    faults: list[Fault] = field(default_factory=list)
    skipped: dict[NotChecked, None] = field(default_factory=dict)
    outputs: dict[KeyPath, torch.Tensor] = field(default_factory=dict)
    error: Exception | None = None  # that no finding explains

    def __post_init__(self) -> None:
        self._differences: dict[tuple[str, OpSite], Difference] = {}
        self._op_calls: dict[str, tuple[tuple[str, OpSite], OpCall]] = {}  # the first fault of each operation
        self._host_draws: list[tuple[OpSite, torch.Tensor]] = []
        self._output_values: NamedTensors = {}
        self._explained_error: str | None = None  # the text of an exception that a difference accounts for
        self._on_gpu = self._ran_backward = False

    @property
    def differences(self) -> list[Difference]:
        return list(self._differences.values())

    def run(self) -> None:
        """Replay forward and backward, rerun forward for each unspecified result, and save the scripts."""
        self.prepare().run(self._replay)
        open_choices = [
            key for key, difference in self._differences.items() if key[0] in ("order", "cast") and not key[1].backward
        ]
        for key in open_choices[:MAX_RERUNS] if self._output_values else ():
            self._differences[key] = replace(self._differences[key], reaches_output=self._reaches_output(key[1]))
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
            self._output_values = _output_values(output)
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
            explained = _caused_by(error, self._explained_error) or _caused_by(error, replay.refusal)
            if forward_done or explained:
                what = "the rest of the backward pass" if forward_done else "the rest of the run"
                self._skip(what, "it stops at the finding above" if explained else f"it raised {wording.error(error)}")
            else:
                self.error = error

    def _observe(self, op_call: OpCall, outcome: Outcome) -> None:
        """Compare one operation's outcome in the model's run with the other device's."""
        self._ran_backward |= op_call.op_site.backward
        if op_call.gpu and not self._on_gpu:
            self._on_gpu = True
            self._forget_host()
        if isinstance(outcome, Exception) and self.gpu is None and explanations.lacks_kernel(outcome):
            self._add(
                Difference(
                    "cpu-lacks", op_call.op_site, op_call.operands(), None, wording.error(outcome), compared=False
                ),
                op_call,
            )
            self._explained_error = str(outcome)
        elif self.gpu is None:
            return
        elif isinstance(outcome, dict) and explanations.is_random(op_call):
            if op_call.gpu is None and op_call.arguments.get("generator") is not None:
                self._host_draws += [(op_call.op_site, drawn) for drawn in outcome.values()]
            else:
                self._add(Difference("random", op_call.op_site), op_call)
        else:
            try:
                difference = explanations.judge(op_call, outcome, self.gpu)
            except explanations.Incomparable as reason:
                self._skip(op_call.op_site.op, str(reason))
                return
            if difference:
                self._add(difference, op_call)
                self._explained_error = str(outcome) if isinstance(outcome, Exception) else self._explained_error

    def _forget_host(self) -> None:
        """Drop what was found on the CPU so far: a model that runs on the GPU does that on the CPU on any machine."""
        self._differences.clear()
        self._op_calls.clear()
        self._host_draws.clear()

    def _note_host_draws(self) -> None:
        """Report draws from a CPU generator only where they are the output.

        Elsewhere they are the usual way to get equal noise on both devices.
        """
        for op_site, drawn in self._host_draws:
            if any(
                drawn.data_ptr() == output.data_ptr()
                for output in self.outputs.values()
                if private_tensors.is_dense(output)
            ):
                self._differences["random", op_site] = Difference("random", op_site)

    def _add(self, difference: Difference, op_call: OpCall) -> None:
        if (key := (difference.explanation, difference.op_site)) not in self._differences and len(
            self._differences
        ) < MAX_DIFFERENCES:
            self._differences[key] = difference
            if self.repro_folder and is_fault(difference) and difference.compared and len(self._op_calls) < MAX_REPROS:
                self._op_calls.setdefault(op_call.name, (key, op_call.frozen()))

    def _skip(self, what: str, reason: str) -> None:
        self.skipped[NotChecked(what, reason)] = None

    def _save(self, key: tuple[str, OpSite], op_call: OpCall) -> None:
        assert self.repro_folder
        try:
            self._differences[key] = replace(
                self._differences[key], repro=str(repro.save(op_call, self._differences[key].gap, self.repro_folder))
            )
        except (OSError, RuntimeError) as error:  # torch.save raises the latter
            self._skip(f"a script that reproduces {op_call.op_site.op}", f"saving failed with {wording.error(error)}")

    def _reaches_output(self, op_site: OpSite) -> bool | None:
        """Return whether the other device's results, put in here, change the output; None if that cannot be tried."""

        def swap(op_call: OpCall, outcome: Outcome) -> None:
            if op_call.op_site == op_site and isinstance(outcome, dict) and self.gpu:
                other = op_call.run(explanations.other_side(op_call, self.gpu))
                for name, result in other.items() if isinstance(other, dict) else ():
                    outcome[name].copy_(result)

        def swapped_in(call: ModelCall) -> NamedTensors | None:
            with collectives_refused(), Replay(self.model, swap, call.writes).running():
                try:
                    return _output_values(call())
                except Exception:
                    return None

        try:
            if (numbers := self.prepare().run(swapped_in)) is None:
                return True
        except CollectiveCalled:
            return None
        relative = relative_tolerance(coarsest_eps(self._output_values.values()))
        return (
            numbers.keys() != self._output_values.keys()
            or first_gap(self._output_values, numbers, relative) is not None
        )


def _output_values(output: Any) -> NamedTensors:
    """Return CPU copies of the tensors and numbers in a model's output, by path."""
    with private_dispatcher.unobserved():
        return {
            str(path): node.detach().to("cpu", copy=True) if torch.is_tensor(node) else torch.tensor(node, device="cpu")
            for path, node in trees.walk(output, OUTPUT)
            if isinstance(node, int | float)
            or (torch.is_tensor(node) and private_tensors.is_dense(node) and not node.is_meta)
        }


def _caused_by(error: BaseException | None, text: str | None) -> bool:
    """Return whether the error or one before it holds this text.

    TorchScript and many libraries wrap an exception in one of their own, so its identity is lost.
    """
    while text and error is not None:
        if text in str(error):
            return True
        error = error.__context__
    return False
