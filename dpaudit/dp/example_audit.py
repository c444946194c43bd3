"""Audits an example call that the user gives, sweeps other batch sizes and replica counts, and builds the report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from dpaudit.core import axis_spec, options
from dpaudit.core.batch import Axes, Batch
from dpaudit.core.session import Session
from dpaudit.dp import examples, loss_function
from dpaudit.dp import sweep as sweeping
from dpaudit.dp.audit import audit_call
from dpaudit.dp.declared_axes import declared_axes
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.layers import layer_table
from dpaudit.dp.loss_function import LossFn, UnusableLossFn
from dpaudit.dp.rules import diagnosis, loss_use, sweep_summary
from dpaudit.dp.rules.sweep_summary import Setting
from dpaudit.dp.wrappers import Target, target_of
from dpaudit.report import wording
from dpaudit.report.records import Finding
from dpaudit.report.report import Report

Progress = Callable[[int, int], None]  # is given the number of settings done, and their total


def _no_progress(done: int, total: int) -> None:
    pass


class ExampleAudit:
    """The audit of one example call. The constructor measures it, and either ``report`` method judges it."""

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Any,
        replicas: int | None,
        dim: Any,
        batch_dims: Any,
        ignore: Any,
        loss_fn: LossFn | None = None,
    ) -> None:
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the model's output, not {type(loss_fn).__name__}")
        self._loss_fn = loss_fn
        self._replicas = None if replicas is None else options.device_count("replicas", replicas)
        self.session = Session(ignore=ignore)
        self.target = target_of(model, self._replicas, None if dim is None else options.integer("dim", dim))
        self.batch = Batch(*options.call_arguments(args, kwargs))
        axis_spec.validate("batch_dims", batch_dims)
        self.declared = declared_axes(batch_dims, self.target, self.batch)
        self.evidence = audit_call(self.target, self.session.model_name(self.target.module), self.batch, self.declared)
        self.session.put_call("example", self.evidence.full_call or self.evidence.call)
        self.session.note(*diagnosis.not_checked(self.evidence))

    def report(self, sweep: bool, layers: bool, progress: Progress = _no_progress) -> Report:
        """Return the report of ``dpaudit.audit``. A sweep calls ``progress`` after each setting."""
        if sweep:
            self._record_sweep([self._replicas] if self._replicas else None, None, progress)
        else:
            self._record_example()
        if layers:
            with self.session.guarded("the layer table"):
                self.session.layers = layer_table(self.target, self.batch)
        return self.session.report()

    def sweep_report(self, counts: list[int] | None, sizes: list[int] | None) -> Report:
        """Return the report of a sweep over these replica counts and batch sizes, or the default ones for None."""
        self._record_sweep(counts, sizes, _no_progress)
        return self.session.report()

    def _record_example(self) -> None:
        """Record the findings of the example alone."""
        self.session.record(self._findings(self.evidence, self.target, self.batch))

    def _findings(self, evidence: Evidence, target: Target, batch: Batch) -> list[Finding]:
        """Return the findings of one call. Its gathered losses are judged by ``loss_fn``, if there is one."""
        session, on_losses = self.session, list[Finding]()
        if self._loss_fn is not None:
            try:
                evidence, on_losses = loss_function.judge(self._loss_fn, target, batch, evidence, session)
            except UnusableLossFn:
                if batch is self.batch:
                    raise
                reason = "it fails on them; let it use only the output, or set batch_sizes to the example's size"
                session.skip("loss_fn on other batch sizes", reason, "inconclusive")
                evidence = loss_use.without_stacked(evidence)
        kept = [finding for finding in on_losses if finding not in session.ignored]
        return [*diagnosis.findings(evidence, session.ignored), *kept]

    def _record_sweep(self, counts: list[int] | None, sizes: list[int] | None, progress: Progress) -> None:
        """Audit each setting, and record each finding once."""
        session, layout = self.session, sweeping.batch_axes(self.evidence, self.batch)
        if layout is None:
            reason = "this example cannot be resized along its batch axes; audit an example for each of them"
            is_asked_for = {*(sizes or ())} - {sum(self.evidence.rows)} or {*(counts or ())} - {self.target.replicas}
            session.skip("other batch sizes and replica counts", reason, "inconclusive" if is_asked_for else "limit")
            self._record_example()
            return
        example_setting = self.target.replicas, layout[1]
        wanted = sweeping.settings(counts or [self.target.replicas, *sweeping.REPLICAS], layout[1], sizes)
        results = {example_setting: self.evidence} if example_setting in wanted else {}
        others = [setting for setting in wanted if setting != example_setting]
        name = self.evidence.call.model
        results |= sweeping.sweep(self.target, name, self.batch, self.declared, layout, others, progress)
        if refused := sorted({size for _, size in wanted} - {size for _, size in results}):
            what, reason = f"batches of {wording.listing(refused, 9)}", "the model fails on them on one device too"
            session.skip(what, reason, "limit" if results else "inconclusive")
        for (_, size), evidence in results.items():
            for skip in evidence.not_checked:
                if skip.kind == "inconclusive" and skip not in self.evidence.not_checked:
                    session.skip(f"{skip.what} for batches of {size}", skip.reason, skip.kind if sizes else "limit")
        if results:
            self._record_results(results, example_setting, layout)
        else:
            self._record_example()

    def _record_results(
        self, results: dict[Setting, Evidence], example_setting: Setting, layout: tuple[Axes, int]
    ) -> None:
        session = self.session
        for evidence in results.values():
            session.note_split(evidence.call)
        replicas, samples = (sorted(set(numbers)) for numbers in zip(*results, strict=True))
        session.compared = (
            f"compared {self.evidence.call.model} on {wording.listing(replicas)} emulated replicas with one device, "
            f"for batches of {wording.listing(samples, 16)}"
        )
        by_setting = {}
        for (count, size), evidence in results.items():
            batch = self.batch if size == layout[1] else examples.resized(self.batch, *layout, size)
            by_setting[count, size] = self._findings(evidence, replace(self.target, replicas=count), batch)
        for setting, finding in sweep_summary.merged(by_setting, example_setting):
            session.record([finding])
            if setting != example_setting:
                session.put_call(setting, results[setting].call)
