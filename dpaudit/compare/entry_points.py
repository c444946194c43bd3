"""The context managers that each process of a comparison enters. They import torch only once they are called."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from dpaudit.compare.folder import Folder
from dpaudit.compare.rerun_evidence import Division
from dpaudit.core.session import Session


def _precision(folder: Folder) -> AbstractContextManager[None]:
    from dpaudit.core.widening import half_as_float32

    return half_as_float32() if folder.widened_steps else nullcontext()


@contextmanager
def in_recorded_process(folder: Folder, session: Session) -> Iterator[None]:
    """Record what this process does on the tape."""
    from dpaudit.compare.events.memory_claims import claiming_memory
    from dpaudit.compare.record.recorder import Recorder, recording
    from dpaudit.compare.reruns.same_batch import SameBatchRecorder

    recorder_class = Recorder if folder.copied is None else SameBatchRecorder
    with _precision(folder), claiming_memory(folder, session), recording(folder, session, recorder_class):
        yield


@contextmanager
def in_reference_process(folder: Folder, accumulates: bool, session: Session) -> Iterator[None]:
    """Make this process follow the tape on one device."""
    from dpaudit.compare.events.memory_claims import claiming_memory
    from dpaudit.compare.reference_run import following

    with _precision(folder), claiming_memory(folder, session), following(folder, accumulates, session):
        yield


def in_reshuffle_process(
    folder: Folder, division: Division, is_pipelined: bool, session: Session
) -> AbstractContextManager[None]:
    """Make this process take part in one run of the reshuffle."""
    from dpaudit.compare.reruns.original import Original
    from dpaudit.compare.reruns.reshuffled import Reshuffled

    if division is Division.ORIGINAL:
        return Original(folder, session).running()
    return Reshuffled(folder, division, is_pipelined, session).running()
