"""The short batch that ends an epoch: what is worth telling of it, and foreseeing it in a run that is stopped early."""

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

MOST_CALLS = 8  # in a row with a short batch; by then it is the usual one


def worth_telling(findings: Iterable[Finding], earlier: Iterable[Finding]) -> list[Finding]:
    """Batch norm is judged by the usual batch. One step an epoch with fewer samples does not decide how it trains."""
    judged = {(found.model, found.rule) for found in earlier if found.rule == "per-replica-norm"}
    return [found for found in findings if found.severity == "error" or (found.model, found.rule) not in judged]


class LastBatches(LoaderListener):
    """Knows the last batch of each loader that the script is reading."""

    def __init__(self) -> None:
        self._passes: weakref.WeakKeyDictionary[LoaderPass, tuple[int, int]] = weakref.WeakKeyDictionary()

    def began(self, loader_pass: LoaderPass) -> None:
        if (last := loader_pass.last_batch_size) and last < loader_pass.sampler.batch_size:
            self._passes[loader_pass] = loader_pass.sampler.batch_size, last

    def coming(self, size: int) -> Iterator[int]:
        """The sizes still to come of a call that has ``size`` samples, which may be several for each loaded one."""
        for loader_pass, (usual, last) in list(self._passes.items()):
            if loader_pass.is_open and not loader_pass.used_up and size % usual == 0:
                yield size // usual * last

    def foresee(self, session: Session, target: Target, batch: Batch, declared: Axes, found: Evidence) -> list[Finding]:
        """What the call that gave ``found`` would show on those batches, which are made from its own samples."""
        name, layout = found.call.model, sweep.batch_axes(found, batch)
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
            loud = [one for one in worth_telling(foreseen, session.report().findings) if one.severity != "info"]
            note = f"foreseen for the epoch's last batch, which the loader gives {size} samples, unless it is skipped"
            findings += [replace(one, notes=(*one.notes, note)) for one in loud]
        return findings
