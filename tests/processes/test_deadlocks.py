import threading
from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from dpaudit.processes import signals, supervisor
from dpaudit.processes.deadlocks import has_all_ranks, is_hopeless
from dpaudit.processes.folder import ProcessState, Stall
from dpaudit.processes.plan import Plan, Script

STUCK, ELSEWHERE = Stall(10, True, ()), Stall(10, False, ())
LAUNCHER = ProcessState("launcher", 1, 0, stall=ELSEWHERE)


@given(st.lists(st.sampled_from([STUCK, STUCK, ELSEWHERE, Stall(9, True, ()), None]), min_size=1), st.data())
def test_a_job_is_hopeless_only_if_every_rank_has_long_been_in_a_collective(waits, data):
    """Whether they have joined the group yet, and whether rank 0 or a launcher started the others."""
    parent = data.draw(st.sampled_from([LAUNCHER.pid, 10]))
    ranks = [
        ProcessState("", 10 + rank, parent, rank, data.draw(st.booleans()), stall=w) for rank, w in enumerate(waits)
    ]
    ranks[0] = replace(ranks[0], parent_pid=LAUNCHER.pid)
    workers = [
        ProcessState("", 100 + rank.pid, rank.pid, rank.rank, stall=ELSEWHERE) for rank in ranks if rank.is_active
    ]
    assert is_hopeless([LAUNCHER, *ranks, *workers], 10) == (set(waits) == {STUCK})


def test_a_worker_that_joins_the_group_as_its_parents_rank_can_never_go_on():
    ranks = [ProcessState("", 10 + rank, 1, rank, 2, is_active=True, stall=ELSEWHERE) for rank in (0, 1)]
    workers = [ProcessState("", 20 + rank, 10 + rank, rank, 2, stall=STUCK) for rank in (0, 1)]
    assert is_hopeless([*ranks, *workers], 10)
    late_rank_of_another_group = ProcessState("", 30, 1, 1, 2, stall=ELSEWHERE)
    assert not is_hopeless([*ranks, workers[0], late_rank_of_another_group], 10)


def test_a_launcher_alone_is_not_stuck():
    assert not is_hopeless([LAUNCHER], 10)


def test_a_rank_that_is_late_is_waited_for_whoever_started_it():
    first = ProcessState("", 10, 1, 0, 2, is_active=True, stall=STUCK, is_alive=True)
    late = ProcessState("", 11, first.pid, 1, 2, stall=ELSEWHERE, is_alive=True)
    assert not has_all_ranks([first])
    assert has_all_ranks([first, late]) and not is_hopeless([first, late], 10)


def test_the_ranks_of_an_earlier_attempt_do_not_stand_for_this_ones():
    earlier = [ProcessState("", 5 + rank, 1, rank, 2, has_ended=True) for rank in (0, 1)]
    waiting, left = (
        ProcessState("", 10, 1, 0, 2, stall=STUCK, is_alive=True),
        ProcessState("", 11, 1, 1, 2, has_ended=True),
    )
    assert not has_all_ranks([*earlier, waiting])
    assert has_all_ranks([*earlier, waiting, left])


def test_a_process_that_outlasts_a_kill_does_not_keep_the_report(monkeypatch):
    immortal = SimpleNamespace(pid=0, returncode=None, poll=lambda: None)
    monkeypatch.setattr(supervisor, "subprocess", SimpleNamespace(Popen=lambda *args, **options: immortal))
    monkeypatch.setattr(signals, "send", lambda pids, number: None)
    monkeypatch.setattr(signals, "GRACE", 0.01)
    (stop := threading.Event()).set()
    assert supervisor.run_job(Script("train.py"), Plan(), stop=stop).report.verdict == "inconclusive"
