"""What --quick leaves of a script's loops. The oracle is the same loop, run whole."""

import dataclasses
import itertools
import threading
import time
import types
from datetime import datetime, timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from dpaudit.core.session import Session
from dpaudit.distributed.job import StepLimit
from dpaudit.processes.plan import Jumps
from dpaudit.processes.quick import agreement, loop_source
from dpaudit.processes.quick.fast_forward import IDLE_STEPS, fast_forwarding
from dpaudit.processes.quick.passes import STREAM_HEAD
from tests.distributed import jobs


class Training:
    """A model's step, and a log of what a loop has done."""

    def __init__(self):
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.0)
        self.log = set()

    def backward(self):
        self.model(torch.ones(1)).sum().backward()

    def step(self, *position):
        self.backward()
        self.optimizer.step()
        self.log.add(("step", *position))

    def events(self, kind):
        return sorted(entry[1:] for entry in self.log if entry[0] == kind)


def quickly(loop, *arguments, jumps=Jumps(), **keywords):  # noqa: B008
    with fast_forwarding(session := Session(), jumps):
        try:
            loop(training := Training(), *arguments, **keywords)
        except StepLimit:
            training.log.add(("ended",))
    return training, session.report()


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def epochs_of_batches(training, epochs, size, accumulated, every, workers=0):
    loader, step = DataLoader(range(size), num_workers=workers, persistent_workers=bool(workers)), 0
    for epoch in range(epochs):
        for index, batch in enumerate(loader):
            if (index + 1) % accumulated:
                training.backward()
                continue
            step += 1
            training.step(epoch, index, batch.item(), step)
            if step % every == 0:
                training.log.add(("validation", step))
        training.log.add(("epoch", epoch, index, step))
    training.log.add(("end", epoch, step))


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(3, 40), st.integers(1, 3), st.integers(2, 150))
def test_what_runs_is_a_part_of_the_whole_run_with_its_first_validation_and_its_end(epochs, size, accumulated, every):
    epochs_of_batches(whole := Training(), epochs, size, accumulated, every)
    short, report = quickly(epochs_of_batches, epochs, size, accumulated, every)
    assert short.log <= whole.log and report.verdict == "passed"
    assert short.events("end") == whole.events("end")
    assert short.events("validation")[:1] == whole.events("validation")[:1]
    assert short.events("epoch")[:2] == whole.events("epoch")[:2]
    assert len(short.events("step")) <= 18


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_training_takes_a_few_steps(workers):
    training, report = quickly(epochs_of_batches, 300, 600, 1, 1000, workers)
    assert [entry[:3] for entry in training.events("step")] == [
        *((0, index, index) for index in (0, 1, 2, 599)),
        *((1, index, index) for index in (0, 1, 400, 599)),
        (2, 0, 0),
        *((299, index, index) for index in (1, 599)),
    ]
    assert training.events("end") == [(299, 180_000)]
    assert "297 epochs" in [skip.what for skip in report.not_checked]


def by_hand(training):
    for step in range(600_000):
        if step % 2000 == 0 and step > 0:
            training.log.add(("due", step))
        training.step(step)
    training.log.add(("end", step + 1))


def while_true(training):
    state = {"step": 0}
    while True:
        training.step(state["step"])
        state["step"] += 1
        if not state["step"] % 2000:
            training.log.add(("due", state["step"]))
        if state["step"] >= 600_000:
            break
    training.log.add(("end", state["step"]))


def behind_a_progress_bar(training):
    def disabled_bar(items):
        yield from items

    for step in disabled_bar(range(1, 600_001)):
        training.step(step)
        if step % 2000 == 0:
            training.log.add(("due", step))
    training.log.add(("end", step))


def cycle(loader):
    while True:
        yield from loader


def is_time(state, interval):
    return state.progress.step % interval == 0


def cycling(training, repeat=cycle, data=range(70)):
    batches, state = repeat(DataLoader(data)), types.SimpleNamespace(progress=types.SimpleNamespace(step=0))
    while state.progress.step < 600_000:
        next(batches)
        training.step(state.progress.step)
        state.progress.step += 1
        if is_time(state, 50) and is_time(state, 2000):
            training.log.add(("due", state.progress.step))
    training.log.add(("end", state.progress.step))


def sliced_stream(training):
    for step, _ in enumerate(itertools.islice(DataLoader(Endless()), 600_000), 1):
        training.step(step)
        if step % 100 == 0:  # noqa: SIM102
            if step % 2000 == 0:
                training.log.add(("due", step))
    training.log.add(("end", step))


def counting_samples(training):
    samples = 0
    for _ in itertools.count():
        training.step(samples)
        samples += 32
        if samples % 64_000 == 0:
            training.log.add(("due", samples // 32))
        if samples >= 32 * 600_000:
            break
    training.log.add(("end", samples // 32))


def counting_batches(training):
    loader = DataLoader(range(1000))
    for epoch in range(600):
        batches = iter(loader)
        for index in range(len(loader)):
            next(batches)
            training.step(step := epoch * len(loader) + index + 1)
        if (epoch + 1) % 2 == 0:
            training.log.add(("due", step))
    training.log.add(("end", step))


def behind_a_prefetcher(training):
    loader, step = DataLoader(range(600)), 0
    for _ in range(1000):
        batches = iter(loader)
        coming = next(batches)
        while coming is not None:
            coming = next(batches, None)
            training.step(step := step + 1)
            if step % 2000 == 0:
                training.log.add(("due", step))
    training.log.add(("end", step))


def dividing_a_slot(training):
    state = dataclasses.make_dataclass("State", ["step", "evaluations"], slots=True)(0, 0)
    for _ in range(600_000):
        training.step(state.step)
        state.step += 1
        if state.step // 2000 > state.evaluations:
            state.evaluations = state.step // 2000
            training.log.add(("due", state.step))
    training.log.add(("end", state.step))


@pytest.mark.parametrize(
    "loop",
    [
        by_hand,
        while_true,
        behind_a_progress_bar,
        cycling,
        lambda training: cycling(training, itertools.cycle),
        lambda training: cycling(training, iter, Endless()),
        sliced_stream,
        counting_samples,
        counting_batches,
        behind_a_prefetcher,
        dividing_a_slot,
    ],
)
def test_each_way_to_write_a_loop_reaches_its_validation_and_its_end(loop):
    training, report = quickly(loop)
    assert (training.events("due")[0], training.events("end")) == ((2000,), [(600_000,)])
    assert len(training.events("step")) < 40 and report.verdict == "passed"


def test_conditions_on_the_epoch_are_reached_and_a_history_keeps_its_length():
    def loop(training):
        losses = []
        for epoch in range(1, 301):
            if epoch in (30, 60):
                training.log.add(("due", epoch))
            for _ in DataLoader(range(50)):
                training.step(epoch)
            losses.append(0.5)
            if epoch > 100 and epoch % 25 == 0:
                training.log.add(("due", epoch))
        training.log.add(("end", len(losses)))

    training, _ = quickly(loop)
    assert training.events("due") == [(30,), (60,), (125,), (300,)] and training.events("end") == [(300,)]


@pytest.mark.parametrize("stride", [1, 50])
def test_a_moved_counter_is_still_a_key_of_the_dict_that_it_numbers(stride):
    def loop(training):
        bars, latest = {0: "first"}, 0
        for epoch in range(300):
            for _ in DataLoader(range(50)):
                training.step(epoch)
            training.log.add(("hidden", bars[latest]))
            bars[latest := latest + stride] = "later"
        training.log.add(("end", latest, len(bars)))

    training, _ = quickly(loop)
    assert training.events("end") == [(300 * stride, 301)] and len(training.events("step")) < 20


def test_no_jump_comes_before_the_counters_have_shown_their_new_pace():
    def loop(training):
        seen = 0
        for index, _ in enumerate(DataLoader(range(500))):
            seen += 1  # noqa: SIM113
            if index < 2 or index % 2:  # accumulation that grows, as in a warm-up
                training.step(index, seen)
            else:
                training.backward()

    steps = quickly(loop)[0].events("step")
    assert all(seen == index + 1 for index, seen in steps) and len(steps) < 12


@pytest.mark.parametrize("side_batches", [2, 7, 50])
def test_a_second_loader_that_starts_again_ends_no_epoch(side_batches):
    def loop(training):
        side = DataLoader(range(side_batches))
        labelled = iter(side)
        for epoch in range(300):
            for index, _ in enumerate(DataLoader(range(97))):
                if next(labelled, None) is None:
                    next(labelled := iter(side))
                training.step(epoch, index)

    training, report = quickly(loop)
    assert training.events("step")[-1] == (299, 96) and len(training.events("step")) < 20
    assert report.verdict == "passed"


def test_a_place_in_a_buffer_is_not_moved_past_its_end():
    def loop(training):
        tokens, place = bytes(1000), 0
        for step in range(100_000):
            training.step(step, tokens[place])
            place += 8
            if place >= len(tokens):
                place = 0

    assert quickly(loop)[0].events("step")[-1] == (99_999, 0)


class Again:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Lasting(DataLoader):
    """Keeps one endless iterator, so that its workers live on."""

    def __init__(self, size):
        super().__init__(range(size), batch_sampler=Again(BatchSampler(range(size), 1, False)))
        self.endless = super().__iter__()

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.endless)


class Sliced(Lasting):
    def __iter__(self):
        return itertools.islice(self.endless, len(self))


class Batches(dataloader._BaseDataLoaderIter):
    def _next_data(self):
        return self._collate_fn([self._dataset[index] for index in self._next_index()])


class WithItsIterator(DataLoader):
    def __init__(self, size):
        super().__init__(range(size))

    def _get_iterator(self):
        return Batches(self)


@pytest.mark.parametrize("kind", [Lasting, Sliced, WithItsIterator])
def test_loaders_with_iterators_of_their_own_are_shortened(kind):
    def loop(training):
        train, held_out = kind(500), kind(90)
        for epoch in range(50):
            for batch in train:
                training.step(batch.item())
            with torch.no_grad():
                training.log.add(("evaluated", epoch, *(batch.item() for batch in held_out)))

    training, _ = quickly(loop)
    assert training.events("step") == [(0,), (1,), (2,), (499,)]
    assert training.events("evaluated") == [(epoch, 0, 1, 89) for epoch in (0, 1, 49)]


@given(st.integers(1, 60), st.integers(1, 7), st.booleans(), st.booleans())
def test_an_evaluation_is_its_first_two_batches_and_its_last(size, batch_size, shuffle, drop_last):
    @torch.no_grad()
    def batches():
        generator = torch.Generator().manual_seed(1)
        loader = DataLoader(range(size), batch_size, shuffle, drop_last=drop_last, generator=generator)
        counted, iterator = [], iter(loader)
        for _ in range(len(loader)):
            counted.append(len(next(iterator)))
        return counted, [batch.tolist() for batch in loader]

    whole = batches()
    with fast_forwarding(Session(), Jumps()):
        assert batches() == tuple(part[:2] + part[2:][-1:] for part in whole)


@torch.no_grad()
def test_a_counted_evaluation_is_shortened_whatever_an_outer_loop_has_left():
    with fast_forwarding(Session(), Jumps()):
        loader = Lasting(9)
        assert [len(list(loader)) for _ in range(12)] == [3] * 12


def test_streams_are_ended_unless_the_script_insists_on_more():
    def loop(training):
        for batch in DataLoader(Endless()):
            training.step(batch.item())
        with torch.no_grad():
            batches = iter(DataLoader(Endless()))
            training.log.add(("end", sum(1 for _ in DataLoader(Endless())), 0))
            for _ in range(50):
                next(batches)

    training, report = quickly(loop)
    assert (len(training.events("step")), training.events("end"), report.ok) == (24, [(STREAM_HEAD, 0)], True)


def test_steps_that_a_scaler_skips_use_up_nothing():
    def loop(training):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
        training.optimizer.register_step_post_hook(lambda *_: training.log.add(("step", index)))
        for index, _ in enumerate(DataLoader(range(500))):  # noqa: B007
            training.optimizer.zero_grad()
            scaler.scale(training.model(torch.ones(1)).sum() * 2.0**99).backward()
            scaler.step(training.optimizer)
            scaler.update()

    assert quickly(loop)[0].events("step") == [(12,), (13,), (14,), (499,)]


def test_weights_that_are_updated_by_hand_get_to_the_end_too():
    model, calls = torch.nn.Linear(1, 1), []
    with fast_forwarding(Session(), Jumps()):
        for epoch in range(300):
            for _ in DataLoader(range(99)):
                model(torch.ones(1)).backward()
                calls.append(str(epoch))
    assert len(calls) == 10 and calls[-1] == "299"


def test_a_loop_without_an_end_is_ended_after_its_last_condition():
    def loop(training):
        step = 0
        while True:
            training.step(step := step + 1)
            if step % 5000 == 0:
                training.log.add(("due", step))

    training, report = quickly(loop)
    assert (training.events("due"), training.events("ended"), report.verdict) == ([(5000,)], [()], "passed")
    assert len(training.events("step")) <= IDLE_STEPS + 10


def test_a_librarys_loop_over_a_stream_gets_to_its_validation(monkeypatch):
    library = {"DataLoader": DataLoader, "Endless": Endless}
    source = "def fit(training):\n for _ in DataLoader(Endless()): training.step()\n training.log.add(('validation',))"
    exec(compile(source, "site-packages/some_trainer.py", "exec"), library)
    monkeypatch.setattr(loop_source, "has_more_to_run", lambda *_: False)  # as if `fit()` were the script's last line
    assert quickly(library["fit"])[0].events("validation") == [()]


def test_a_loader_is_inconclusive_if_an_endless_loop_is_ended_before_it_is_read():
    def loop(training):
        held_out, alarm = DataLoader(range(4)), threading.Event()
        while True:
            training.step()
            if alarm.is_set():
                list(held_out)

    training, report = quickly(loop)
    assert training.events("ended") and [skip.what[:14] for skip in report.undecided] == ["the DataLoader"]


def test_what_the_budget_cuts_off_is_inconclusive_with_its_line():
    def loop(training):
        held_out, count = DataLoader(range(4)), torch.zeros((), dtype=torch.long)
        while True:
            training.step()
            step = int(count.add_(1))
            if step % 10**7 == 0:
                list(held_out)

    _, report = quickly(loop, jumps=Jumps(seconds=1.0))
    rest, loader = report.undecided
    first = loop.__code__.co_firstlineno
    assert f"condition at test_quick.py:{first + 5}" in rest.reason and "--time-budget" in rest.reason
    assert loader.what == f"the DataLoader made at test_quick.py:{first + 1}"


@pytest.mark.parametrize(("seconds", "verdict"), [(3600, "inconclusive"), (None, "passed")])
def test_an_unread_loader_is_inconclusive_if_a_condition_could_not_be_reached(seconds, verdict):
    def loop(training):
        held_out, began = DataLoader(range(4)), time.perf_counter()
        for _ in range(10**6):
            training.step()
            if seconds and time.perf_counter() - began > seconds:
                list(held_out)

    assert quickly(loop)[1].verdict == verdict


def by_the_date(training, held_out):
    began = datetime.now()
    for _ in range(10**6):
        training.step()
        if datetime.now() - began > timedelta(minutes=30):
            list(held_out)


def by_a_countdown(training, held_out):
    steps_left = 2000
    for _ in range(10**6):
        training.step()
        if steps_left <= 0:
            list(held_out)
        steps_left -= 1


def by_uneven_tokens(training, held_out):
    tokens = 0
    for step in range(10**6):
        training.step()
        if tokens > 500_000:
            list(held_out)
        tokens += 100 + step % 7


@pytest.mark.parametrize("loop", [by_the_date, by_a_countdown, by_uneven_tokens])
def test_a_validation_that_no_jump_leads_to_is_named(loop):
    _, report = quickly(lambda training: loop(training, DataLoader(range(4))))
    (loader,) = report.undecided
    assert f"did not wait for test_quick.py:{loop.__code__.co_firstlineno + 4}" in loader.reason


def test_a_condition_on_the_batchs_index_that_was_reached_is_not_listed():
    def loop(training):
        for _ in range(50):
            for index, _ in enumerate(DataLoader(range(300))):
                if index == 77:
                    training.log.add(("due",))
                training.step()

    training, report = quickly(loop)
    assert training.events("due") and not [skip for skip in report.not_checked if "condition" in skip.what]


def test_a_follower_makes_the_jumps_of_the_leader(tmp_path):
    leader, _ = quickly(epochs_of_batches, 300, 600, 2, 1000, jumps=Jumps(folder=str(tmp_path)))
    follower, _ = quickly(epochs_of_batches, 300, 600, 2, 10**9, jumps=Jumps(folder=str(tmp_path), leads=False))
    assert follower.events("step") == leader.events("step") and leader.events("validation")


def validates_on_one_rank(rank):
    def loop(training):
        for step, _ in enumerate(DataLoader(range(5000 + 2 * rank)), 1):
            training.step(step)
            if dist.get_rank() == 1:  # noqa: SIM102
                if step % 1000 == 0:
                    training.log.add(("due", step))
            if step == 5000:
                break
        with torch.no_grad():
            for batch in DataLoader(range(50 + 7 * rank)):
                training.log.add(("evaluated", batch.item()))

    agreement.MEETING = 60  # the other rank may be slow
    training, _ = quickly(loop)
    return [entry[0] for kind in ("step", "evaluated") for entry in training.events(kind)]


def test_all_ranks_jump_alike_and_a_longer_evaluation_stays_longer():
    outcome, steps = jobs.run(validates_on_one_rank, watch=None), [1, 2, 3, 1001, 5000]
    assert outcome.values == {0: [*steps, 0, 1, 49], 1: [*steps, 0, 1, 2, 56]}, outcome.errors


AT_MODULE_LEVEL = """
for epoch in range(300):
    for batch in DataLoader(range(40)):
        training.step()
    doubled = [
        2 * batch
        for batch in range(3)
        if batch < 5
    ]
    seen.append((epoch, doubled))
"""


def test_a_comprehension_in_a_module_keeps_its_variable_and_the_epoch_moves(tmp_path):
    (script := tmp_path / "train.py").write_text(AT_MODULE_LEVEL)
    variables = {"DataLoader": DataLoader, "seen": []}
    quickly(lambda training: exec(compile(AT_MODULE_LEVEL, script, "exec"), variables | {"training": training}))
    assert variables["seen"] == [(epoch, [0, 2, 4]) for epoch in (0, 1, 299)]
