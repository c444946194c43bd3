"""Cards, sizes, the ranks that run, and the values that the search tries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.cli import main
from dpaudit.fit import cards, ranks, search
from dpaudit.fit.evidence import Block, Role, Trace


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
