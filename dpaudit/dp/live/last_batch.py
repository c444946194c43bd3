"""Handles the short batch that ends an epoch: filters its findings, and audits it in advance if the run stops early."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dpaudit.core.batch import Axes, Batch
from dpaudit.core.session import Session
from dpaudit.dp import examples, sweep
from dpaudit.dp.audit import FailsOnOneDevice, audit_call
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.rules import diagnosis, loss_use
from dpaudit.dp.wrappers import Target
from dpaudit.observe.loaders import LoaderListener, LoaderPass
from dpaudit.report.records import Finding

MAX_CALLS = 8  # in a row with a short batch; by then it is the usual one


def worth_reporting(findings: Iterable[Finding], earlier: Iterable[Finding]) -> list[Finding]:
    """Return a short batch's findings, without those on batch norm if the usual batch has one.

    One step an epoch with fewer samples does not decide how batch norm trains.
    """
    judged = {(finding.model, finding.rule) for finding in earlier if finding.rule == "per-replica-norm"}
    return [
        finding for finding in findings if finding.severity == "error" or (finding.model, finding.rule) not in judged
    ]


class LastBatches(LoaderListener):
    """Tracks the size of the last batch of each DataLoader that the script is reading."""

    def __init__(self) -> None:
        self._passes: weakref.WeakKeyDictionary[LoaderPass, tuple[int, int]] = weakref.WeakKeyDictionary()

    def began(self, loader_pass: LoaderPass) -> None:
        if (last := loader_pass.last_batch_size) and last < loader_pass.sampler.batch_size:
            self._passes[loader_pass] = loader_pass.sampler.batch_size, last

    def coming(self, size: int) -> Iterator[int]:
        """Yield the last-batch sizes still to come for a call of ``size`` samples.

        A call may have several samples for each one that was loaded.
        """
        for loader_pass, (usual, last) in list(self._passes.items()):
            if loader_pass.is_open and not loader_pass.used_up and size % usual == 0:
                yield size // usual * last

    def foresee(
        self, session: Session, target: Target, batch: Batch, declared: Axes, evidence: Evidence
    ) -> list[Finding]:
        """Return the findings that a call would have on those last batches, which are made from its own samples."""
        name, layout = evidence.call.model, sweep.batch_axes(evidence, batch)
        findings: list[Finding] = []
        for size in set(self.coming(layout[1] if layout else batch.size(target.dim))):
            what = f"the epoch's last batch of {size} for {name}"
            if layout is None:
                session.skip(what, "this call cannot be resized along its batch axes; run a whole epoch")
                continue
            try:
                last = audit_call(target, name, examples.resized(batch, *layout, size), declared)
            except FailsOnOneDevice as error:
                session.skip(what, str(error))
                continue
            if losses := [output.path for output in loss_use.judged_by_use(last)]:
                session.skip(f"the reduction of {losses[0]} in {what}", "only backward shows it; run a whole epoch")
            foreseen = diagnosis.findings(loss_use.without_stacked(last), session.ignored)
            serious = [
                finding
                for finding in worth_reporting(foreseen, session.report().findings)
                if finding.severity != "info"
            ]
            note = f"foreseen for the epoch's last batch, which the loader gives {size} samples, unless it is skipped"
            findings += [replace(finding, notes=(*finding.notes, note)) for finding in serious]
        return findings
