"""Cards, sizes, the ranks that run, and the values that the search tries."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.cli import main
from dpaudit.fit import cards, driver, ranks, search
from dpaudit.fit.evidence import Block, Role, Trace
from dpaudit.fit.inside import user_source


@pytest.mark.parametrize("text", ["24GB", "24 GiB", "24g", " 24 gb ", "24", "24.0G", "24,576 MiB", str(24 * 2**30)])
def test_sizes_as_people_type_them(text):
    assert cards.size_in_bytes(text) == 24 * 2**30


@pytest.mark.parametrize("text", ["", "lots", "0GB", "-24GB", "24 parsecs", "24576", "nan"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="such as 24GB"):
        cards.size_in_bytes(text)


@pytest.mark.parametrize(
    "text, name",
    [
        *((name, name) for name in cards.CARDS),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("A100 80G", "a100-80gb"),
        ("GeForce RTX 4090", "rtx-4090"),
        ("3090", "rtx-3090"),
        ("Tesla T4", "t4"),
    ],
)
def test_cards_as_people_name_them(text, name):
    assert cards.card_named(text).name == name


@pytest.mark.parametrize(
    "words, problem",
    [
        (["--card", "a100"], "write a100-40gb or a100-80gb"),
        (["--card", "h101"], "did you mean h100"),
        (["--card", "h100-40gb"], "unknown card"),
        (["--memory", "much"], "such as 24GB"),
    ],
)
def test_the_command_explains_a_wrong_card(words, problem, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *words, __file__])
    assert problem in capsys.readouterr().err


def test_a_search_needs_a_card(capsys):
    assert main(["fit", __file__, "--batch-size={}"]) == 2
    assert "give --card or --memory" in capsys.readouterr().err


@settings(derandomize=True, deadline=None)
@given(st.floats(0.01, 1.2), st.floats(1e-4, 0.5), st.sampled_from([1, 2]), st.floats(0, 0.9))
def test_the_search_ends_at_the_largest_value_that_fits(fixed, slope, power, floor):
    def load(value):
        return max(floor, fixed + slope * value**power)

    loads, fitting, failing, value = {}, 0, None, 8
    while value is not None:
        loads[value] = load(value)
        fitting, failing = (value, failing) if loads[value] <= 1 else (fitting, value)
        value = search.next_value(loads, fitting, failing)
    assert load(fitting + 1) > 1 and (not fitting or load(fitting) <= 1)
    assert len(loads) <= search.MOST_RUNS


def traces(peaks, **facts):
    return [Trace(rank, events={0: [Block(peak, Role.WEIGHTS, 0)]}, **facts) for rank, peak in peaks.items()]


def test_more_ranks_run_only_where_they_differ():
    assert ranks.first_choice(64) == (0, 63) and ranks.first_choice(1) == (0,)
    assert ranks.next_choice(64, (0, 63), traces({0: 1000, 63: 999})) is None
    assert ranks.next_choice(64, (0, 63), traces({0: 2000, 63: 1000})) == (0, 1, 63)
    assert ranks.next_choice(64, (0, 1, 63), traces({0: 2000, 1: 1000, 63: 1000})) is None
    assert ranks.next_choice(8, (0, 1, 7), traces({0: 1000, 1: 1000, 7: 2000})) == tuple(range(8))
    assert ranks.next_choice(4, (0, 3), traces({0: 1000, 3: 1000}, uses_point_to_point=True)) == (0, 1, 2, 3)


def test_a_rank_that_the_script_singles_out_runs_too():
    kinds = tuple(5 if rank == 5 else min(rank, 1) for rank in range(64))
    assert ranks.next_choice(64, (0, 63), traces({0: 1000, 63: 1000}, kinds_of_ranks=kinds)) == (0, 5, 63)
    assert ranks.next_choice(64, (0, 5, 63), traces({0: 1000, 5: 1000, 63: 1000}, kinds_of_ranks=kinds)) is None
    more = ranks.next_choice(64, (0, 5, 63), traces({0: 1000, 5: 2000, 63: 1000}, kinds_of_ranks=kinds))
    assert len(more) == ranks.MOST_RUNNING and 5 in more


@pytest.fixture
def source(monkeypatch):
    return lambda text: monkeypatch.setattr(user_source, "_nodes", lambda: list(ast.walk(ast.parse(text))))


@pytest.mark.parametrize(
    "text, kinds",
    [
        ("if step % 10 == 0 and dist.get_rank() == 0: pass", [0, 1]),
        ("if args.local_rank != -1 and rank is not None: data = data[rank::world_size]", [0]),
        ("me = int(os.environ['RANK'])\nif me == 3: pass", [0, 3]),
        ("size = 64 if accelerator.process_index in (2, 5) else 8", [0, 2]),
        ("if int(os.getenv('LOCAL_RANK', 0)) == 1: pass\nif rank == dist.get_world_size() // 2: pass", [0, 1, 4]),
        ("if not self.global_rank % 4: pass", [0, 1]),
        ("if rank == args.teacher: pass", list(range(8))),
        ("size = sizes[rank]", list(range(8))),
    ],
)
def test_conditions_on_the_rank(source, text, kinds):
    source(text)
    assert sorted(set(user_source.kinds_of_ranks(8, 4))) == kinds


@pytest.mark.parametrize(
    "text, most",
    [
        ("if len(kept) > 100: kept.pop(0)", 100),
        ("while len(self.kept) >= args.window: del self.kept[0]", 300),
        ("kept = kept[-window:]", 300),
        ("del kept[:-20]", 20),
        ("if step % 50 == 0: kept, total = [], 0", 100),
        ("if step % 50 == 0: print(kept); other.clear(); kept[0] = 1", 0),
        ("if __name__ == '__main__' and window: kept = []", 0),
    ],
)
def test_where_a_list_is_cut_back(source, text, most):
    source(text)
    assert user_source.most_items("kept", {"window": 300, "step": 3}.get, items_per_step=2) == most


def test_the_time_budget_reaches_the_job(monkeypatch):
    def run_job(script, plan, **options):
        raise SystemExit(plan.quick.seconds)

    monkeypatch.setattr(driver, "run_job", run_job)
    with pytest.raises(SystemExit, match="600"):
        main(["fit", "--no-isolation", "--time-budget", "600", __file__])
