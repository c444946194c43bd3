"""The context managers that each process of a comparison enters. They import torch only once they are called."""

from contextlib import AbstractContextManager

from dpaudit.compare.folder import Folder
from dpaudit.compare.rerun_evidence import Division
from dpaudit.core.session import Session


def in_recorded_process(folder: Folder, session: Session) -> AbstractContextManager[None]:
    """Record what this process does on the tape."""
    from dpaudit.compare.record.recorder import Recorder, recording
    from dpaudit.compare.reruns.same_batch import SameBatchRecorder

    return recording(folder, session, Recorder if folder.copied is None else SameBatchRecorder)


def in_reference_process(folder: Folder, accumulates: bool, session: Session) -> AbstractContextManager[None]:
    """Make this process follow the tape on one device."""
    from dpaudit.compare.reference_run import following

    return following(folder, accumulates, session)


def in_reshuffle_process(
    folder: Folder, division: Division, is_pipelined: bool, session: Session
) -> AbstractContextManager[None]:
    """Make this process take part in one run of the reshuffle."""
    from dpaudit.compare.reruns.original import Original
    from dpaudit.compare.reruns.reshuffled import Reshuffled

    if division is Division.ORIGINAL:
        return Original(folder, session).running()
    return Reshuffled(folder, division, is_pipelined, session).running()
