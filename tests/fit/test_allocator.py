"""The model of the caching allocator, and the search for the least limit."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dpaudit.fit.allocator import Allocator
from dpaudit.fit.evidence import MIB, Block, Mark, Role, Trace
from dpaudit.fit.forecast import Forecast, peak_of
from dpaudit.fit.replay import Replay

GIB = 2**30


def block(size, certainty="certain"):
    return Block(size, Role.ACTIVATIONS, 0, certainty=certainty)


def forecast_of(*events, **facts):
    return Forecast(Trace(events={0: [Mark("forward", 0), *events]}, **facts), 0)


@st.composite
def histories(draw):
    events, live = [], []
    for size in draw(st.lists(st.integers(1, 2 * MIB) | st.integers(1, 200 * MIB), min_size=1, max_size=40)):
        live.append(block(size))
        events.append(live[-1])
        while live and draw(st.booleans()):
            events.append(live.pop(draw(st.integers(0, len(live) - 1))))
    return events + live


def test_requests_are_rounded_and_share_segments():
    allocator = Allocator()
    sizes = [allocator.allocate(size).size for size in (1, 513, 2 * MIB, 17 * MIB + 1, 21 * MIB + 1)]
    assert sizes == [512, 1024, 2 * MIB, 18 * MIB, 22 * MIB]  # a rest of under 1 MiB is not split off
    assert allocator.reserved == (2 + 20 + 22) * MIB


def test_streams_do_not_share_free_memory():
    allocator = Allocator()
    allocator.free(allocator.allocate(100 * MIB, stream=0))
    allocator.allocate(100 * MIB, stream=1)
    assert allocator.reserved == 200 * MIB


def test_the_cache_is_emptied_before_a_request_fails_but_a_split_segment_stays():
    allocator = Allocator(limit=150 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    allocator.free(allocator.allocate(140 * MIB))
    assert allocator.allocate(20 * MIB) and allocator.allocate(130 * MIB) is None


@settings(derandomize=True, deadline=None, max_examples=60)
@given(histories())
def test_live_spans_never_overlap_and_all_comes_back(events):
    replay = Replay(events)
    for stop in range(1, len(events) + 1):
        replay.run(stop)
        spans = sorted((span.address, span.size, request.size) for request, span in replay.live.items())
        assert all(size >= requested for _, size, requested in spans)
        assert all(spans[i][0] + spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))
        assert sum(size for _, size, _ in spans) == replay.allocator.allocated <= replay.allocator.reserved
    replay.allocator.empty_cache()
    assert replay.allocator.reserved == 0


@settings(derandomize=True, deadline=None, max_examples=60)
@given(histories(), st.integers(0, 4 * GIB))
def test_a_verdict_agrees_with_a_replay_on_that_card(events, capacity):
    forecast = forecast_of(*events)
    assert peak_of(events)[0] <= forecast.measured_limit <= forecast.reserved
    assert forecast.least < forecast.needed < forecast.most
    expected = {"fits": True, "does not fit": False}.get(forecast.verdict(capacity))
    assert expected in (None, forecast.shortage(capacity) is None)


def test_what_is_not_certain_only_widens_the_band():
    weights = block(10 * GIB)
    plain = forecast_of(weights)
    for certainty in ("optional", "possible", "bounded"):
        extra = block(10 * GIB, certainty)
        forecast = forecast_of(weights, extra, extra)
        assert forecast.least == plain.least and forecast.most > 20 * GIB
        assert (forecast.needed > 20 * GIB) == (certainty == "bounded")
        assert forecast.verdict(16 * GIB) == "too close to call"


def test_a_scripts_own_limit_counts():
    assert forecast_of(block(10 * GIB), memory_fractions={0: 0.1}).verdict(80 * GIB) == "does not fit"


def test_expandable_segments_do_not_fragment():
    first, small, second = block(10 * GIB), block(GIB), block(10 * GIB)
    events = first, first, small, second
    assert forecast_of(*events).measured_limit >= 20 * GIB
    assert forecast_of(*events, allocator_options="expandable_segments:True").measured_limit < 11.1 * GIB


def test_the_band_reaches_up_to_where_cudnn_needs_no_smaller_workspace():
    """The workspace finds no room in the segment that two blocks keep from being freed."""
    segment, first, second, workspace = block(4 * GIB), block(GIB), block(GIB), block(2 * GIB + GIB // 2, "optional")
    forecast = forecast_of(segment, segment, first, second, workspace, workspace)
    assert 4 * GIB <= forecast.needed - forecast.overhead < 4.01 * GIB
    assert forecast.verdict(forecast.overhead + 6 * GIB) == "too close to call"
    assert forecast.verdict(forecast.overhead + 8 * GIB) == "fits"
