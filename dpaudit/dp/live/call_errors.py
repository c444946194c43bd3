"""Explains an exception from a live call: finds its cause, shows that one device raises too, or leaves it open."""

from dpaudit.core import frames
from dpaudit.core.session import Session
from dpaudit.dp.audit import FailsOnOneDevice
from dpaudit.dp.emulator.execution import OUT_OF_MEMORY
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.live import misuse, real_call
from dpaudit.dp.live.audited_call import AuditedCall
from dpaudit.dp.rules import raised
from dpaudit.report import wording
from dpaudit.report.records import Finding, NotChecked


def evident_cause(
    audited: AuditedCall, observed: real_call.ObservedCall, error: Exception
) -> Finding | NotChecked | None:
    """Return a cause that has nothing to do with the split: memory, the weights' device, or a fault of the model."""
    text, name, wrapper = wording.error(error), audited.call.model, audited.target.wrapper
    if isinstance(error, OUT_OF_MEMORY):
        return raised.out_of_memory(text, name)
    if wrapper and wrapper.device_ids and not observed.applied and (finding := misuse.weights_elsewhere(wrapper)):
        return finding
    if audited.call.runner == "emulated" or isinstance(audited.outcome, FailsOnOneDevice):
        return raised.on_one_device_too(text, name)
    return None


class CallErrors:
    """The exceptions that one model's calls have raised. Each is diagnosed once for its kind of call, type and line."""

    def __init__(self, session: Session, max_comparisons: int) -> None:
        self._session, self._max_comparisons = session, max_comparisons
        self._diagnoses: dict[object, list[Finding]] = {}

    def needs_comparison(self, audited: AuditedCall, error: Exception) -> bool:
        """Return whether the call should be compared with one device to explain this exception."""
        is_new, is_parallel = _key(audited, error) not in self._diagnoses, audited.call.runner != "emulated"
        return is_new and is_parallel and audited.outcome is None and len(self._diagnoses) < self._max_comparisons

    def diagnose(
        self,
        audited: AuditedCall,
        error: Exception,
        cause: Finding | NotChecked | None,
        shape_evidence: Evidence | None,
    ) -> list[Finding]:
        """Record what explains a new exception, and return the findings to show beside it.

        ``cause`` is the result of ``evident_cause``. Without one, the call's evidence has to account for the exception.
        """
        key = _key(audited, error)
        if key not in self._diagnoses:
            evidence = [outcome for outcome in (audited.outcome, shape_evidence) if isinstance(outcome, Evidence)]
            location = frames.location(frames.error_site(error))
            cause = cause or raised.unexplained(wording.error(error), audited.call.model, evidence, location)
            if isinstance(cause, NotChecked):
                self._session.note(cause)
            findings = [cause] if isinstance(cause, Finding) else []
            audited.new += self._session.record(findings)
            if len(self._diagnoses) < 2 * self._max_comparisons:
                self._diagnoses[key] = [*findings, *audited.kind.findings]
        return self._diagnoses.get(key, [])


def _key(audited: AuditedCall, error: Exception) -> object:
    return id(audited.kind), type(error), frames.error_site(error)
