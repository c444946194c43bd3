"""Decides whether a report's findings, its silence and its fixes are right, without dpaudit's own comparison."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus
from scripts.benchmarks.libraries import plain_torch
from scripts.benchmarks.libraries.plain_torch import gradients, is_close, leaves, outcome, same_gradients, steady

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
SIZE, REPLICAS = 4, 2
_CUT_RULES = {"non-batch-split", "shared-input-split", "unsplit-input", "dropped-samples", "empty-replica"}
_GATHER_RULES = {"unexpected-concat", "ragged-gather", "ungatherable-output"}
_REPLICA_RULES = {"cross-sample-op", "fixed-batch-size", "squeezed-batch", "output-mismatch"}
_SET_ASIDE = {"per-replica-norm", "scalar-gather", "biased-mean", "lost-state"}


@dataclass
class Example:
    """A model, and a function from a batch size to new random inputs."""

    model: nn.Module
    inputs: Callable[[int], Inputs]
    wrapper: nn.Module | None = None  # a DataParallel that takes a list of samples,
    collate: Callable[[list[Any]], Any] | None = None  # and how it makes a replica's argument of them


class Truth:
    """What happens to one call on one device and on replicas, with batch norm and chance set aside."""

    def __init__(self, example: Example, inputs: Inputs) -> None:
        model, (args, kwargs) = steady(example.model), inputs
        self.example = example
        if example.collate:
            (samples,) = args
            args = (example.collate(samples),)
            halves = [((example.collate(half),), {}) for half in (samples[: SIZE // 2], samples[SIZE // 2 :])]
        before = _state(model)
        self.whole = outcome(lambda: model(*args, **kwargs))
        if self.whole.error:
            raise ValueError(f"the example fails on one device: {self.whole.error}")
        self.changes_state = _state(model) != before
        with plain_torch.OperationFacts() as facts:
            outputs = plain_torch.tensors(model(*args, **kwargs)).values()
        self.operation_rules = facts.rules
        totals = [output.sum() for output in outputs if output.requires_grad]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        used = torch.autograd.grad(totals, weights, allow_unused=True) if totals else ()
        self.has_unused_weights = any(gradient is None for gradient in used)
        twin = steady(example.model)

        def parallel(replicate: Callable[[nn.Module], nn.Module]) -> Any:
            chunks = halves if example.collate else plain_torch.scatter((args, kwargs), REPLICAS)
            return plain_torch.gather([replicate(twin)(*chunk, **named) for chunk, named in chunks])

        self.split = outcome(lambda: parallel(plain_torch.replicate))
        self.replicas_fail = bool(self.split.error)
        if self.split.error:
            self.split = outcome(lambda: parallel(lambda module: module))
        self.scalars = {path for path, tensor in self.whole.tensors.items() if not tensor.dim()}
        self.wrong = {
            path
            for path, tensor in self.whole.tensors.items()
            if path not in self.scalars and not is_close(self.split.tensors.get(path), tensor)
        }
        right = [path for path in self.whole.tensors if path not in self.wrong | self.scalars]
        self.gradients_agree = bool(self.split.error) or same_gradients(
            gradients(twin, [self.split.tensors[path] for path in right]),
            gradients(model, [self.whole.tensors[path] for path in right]),
        )
        self.miscut = set() if example.collate else _miscut(example)

    def is_true(self, finding: Any) -> bool | None:
        """Return whether a finding is true, or None for a rule that this oracle cannot judge."""
        rule, path = finding.rule, re.sub(r"\.(\w+)", r"['\1']", finding.path or "")
        fails = bool(self.split.error)
        if rule in _CUT_RULES:
            is_named = rule == "dropped-samples" or any(other.startswith(path) for other in self.miscut)
            return bool(self.miscut) and is_named
        if rule in ("scalar-gather", "biased-mean"):
            return path in self.scalars and (rule == "scalar-gather" or fails or not self._mean_is_right(path))
        if rule in _GATHER_RULES:
            return fails or any(other.startswith(path) for other in self.wrong)
        if rule in _REPLICA_RULES:
            is_off = path in self.wrong or (path in self.scalars and not fails and not self._mean_is_right(path))
            return not self.miscut and (fails or is_off)
        norms = [module for module in self.example.model.modules() if hasattr(module, "running_mean")]
        return {
            "per-replica-norm": any(module.training for module in norms),
            "replica-parameters": self.replicas_fail,
            "lost-state": self.changes_state,
            "shared-state": self.changes_state,
            "gradient-mismatch": self.has_unused_weights if finding.severity == "info" else not self.gradients_agree,
            **{name: name in self.operation_rules for name in ("unspecified-order", "invalid-value")},
        }.get(rule)

    def _mean_is_right(self, path: str) -> bool:
        return bool(torch.isclose(self.split.tensors[path].float().mean(), self.whole.tensors[path].float(), 2e-5, 0))

    def is_missed(self, findings: list[Any]) -> bool:
        """Return whether something goes wrong that no finding accounts for."""
        rules = {finding.rule for finding in findings if finding.severity != "info"}
        goes_wrong = self.replicas_fail or bool(self.wrong) or not self.gradients_agree
        return (goes_wrong and rules <= _SET_ASIDE) or (bool(self.scalars) and not rules)


def _state(model: nn.Module) -> list[Any]:
    """Return a value that changes when a module's attribute is assigned or its buffer is written."""
    attributes = [(name, id(value)) for module in model.modules() for name, value in vars(module).items()]
    return [*attributes, *((id(buffer), buffer._version) for buffer in model.buffers())]


def _miscut(example: Example) -> set[str]:
    """Return the inputs that are not tensors with one row for each sample, going by two batch sizes."""
    small, large = (
        {**dict(leaves(args, "args")), **dict(leaves(kwargs, "kwargs"))}
        for args, kwargs in map(example.inputs, (SIZE, SIZE + 1))
    )
    return {
        path
        for path, value in large.items()
        if not isinstance(value, bool | int | float | str | None)
        if not (isinstance(small.get(path), Tensor) and small[path].shape[:1] + value.shape[:1] == (SIZE, SIZE + 1))
    }


def offered_fixes(report: Any) -> dict[str, bool]:
    """Return each call that the help says was tried, and whether it is said to match with nothing set aside."""
    pattern = r"((?:dpaudit|nn)\.DataParallel\(model.*\))\s+\(tried: matches one device(\)?)"
    return {call: bool(end) for finding in report.findings for call, end in re.findall(pattern, finding.help)}


def fault_of_fix(example: Example, call: str, is_exact: bool) -> str:
    """Paste a fix, run it on virtual GPUs with new and uneven batches, and return what is wrong with it, or ""."""
    return _fault_on(example, call, is_exact, 5, 2) or _fault_on(example, call, is_exact, 8, 3)


def _fault_on(example: Example, call: str, is_exact: bool, size: int, count: int) -> str:
    inputs, model = example.inputs(size), steady(example.model)
    with torch.no_grad():  # as after some training: a fresh model gives every sample nearly the same loss
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
    twin = steady(model)

    def run(module: Any, inputs: Inputs) -> plain_torch.Outcome:
        return outcome(lambda: module(*inputs[0], **inputs[1]))

    expected, larger = run(model, inputs).tensors, example.inputs(size + 1)
    chunks = [
        run(model, plain_torch.samples(inputs, larger, slice(int(rows[0]), int(rows[-1]) + 1))).tensors
        for rows in torch.arange(size).chunk(count)
    ]
    with VirtualGpus(count):
        actual, error = run(eval(call, {"dpaudit": dpaudit, "nn": nn, "model": twin.cuda()}), inputs)
        if error or actual.keys() != expected.keys():
            return error or "the outputs have another structure"
        pasted = gradients(twin, list(actual.values()))
        actual = {path: tensor.detach().cpu() for path, tensor in actual.items()}
    # A loss may come back once for each replica, which is a finding of its own. Each must then be one device's loss
    # for that replica's samples.
    for path, tensor in expected.items():
        if not is_exact and not tensor.dim() and actual[path].dim():
            expected[path] = torch.stack([chunk[path] for chunk in chunks])
        if not is_close(actual[path], expected[path]):
            return f"{path} differs"
    return "" if same_gradients(pasted, gradients(model, list(expected.values()))) else "the gradients differ"


def judge(example: Example) -> tuple[dict[str, Any], Any]:
    """Audit an example, and return the report with a record of what is right and wrong in it."""
    inputs = example.inputs(SIZE)
    truth = Truth(example, inputs)
    report = dpaudit.audit(example.wrapper or example.model, *inputs, replicas=REPLICAS)
    verdicts = [(finding.rule, truth.is_true(finding)) for finding in report.findings]
    faults = {call: fault_of_fix(example, call, is_exact) for call, is_exact in offered_fixes(report).items()}
    records = [*report.inputs, *report.outputs]
    return {
        "verdict": report.verdict,
        "findings": [rule for rule, _ in verdicts],
        "false": [rule for rule, is_true in verdicts if is_true is False],
        "unjudged": [rule for rule, is_true in verdicts if is_true is None],
        "missed": truth.is_missed(list(report.findings)),
        "fixes": list(faults),
        "wrong_fixes": [f"{call}: {fault}" for call, fault in faults.items() if fault],
        "axes": len(records),
        "guessed": sum(record.batch_dim_source == "guessed" for record in records),
        "unknown": [record.path for record in records if record.batch_dim_source == "unknown"],
    }, report
