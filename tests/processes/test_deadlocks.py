from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from dpaudit.processes.deadlocks import is_hopeless
from dpaudit.processes.folder import State, Wait

STUCK, ELSEWHERE = Wait(10, True, ()), Wait(10, False, ())
LAUNCHER = State("launcher", 1, 0, wait=ELSEWHERE)


@given(st.lists(st.sampled_from([STUCK, STUCK, ELSEWHERE, Wait(9, True, ()), None]), min_size=1), st.data())
def test_a_job_is_hopeless_only_if_every_rank_has_long_been_in_a_collective(waits, data):
    """Whether they have joined the group yet, and whether rank 0 or a launcher started the others."""
    parent = data.draw(st.sampled_from([LAUNCHER.pid, 10]))
    ranks = [State("", 10 + rank, parent, rank, data.draw(st.booleans()), wait=w) for rank, w in enumerate(waits)]
    ranks[0] = replace(ranks[0], parent=LAUNCHER.pid)
    workers = [State("", 100 + rank.pid, rank.pid, rank.rank, wait=ELSEWHERE) for rank in ranks if rank.is_active]
    assert is_hopeless([LAUNCHER, *ranks, *workers], 10) == (set(waits) == {STUCK})


def test_a_launcher_alone_is_not_stuck():
    assert not is_hopeless([LAUNCHER], 10)
