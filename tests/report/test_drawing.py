"""What the picture says, read from its markup."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit
from dpaudit.report import html
from dpaudit.report.html import blocks
from dpaudit.report.records import Call, Finding, Layer, Location, NotChecked, Results, TensorRecord
from tests.report import reports
from tests.report.reports import of_call, tensor


def parse(results):
    """Strictly, so that a stray tag or an unescaped character is an error."""
    before, _, rest = html.fragment(results).partition("<style>")
    return ElementTree.fromstring(before + rest.partition("</style>")[2])


def find(element, name):
    return [found for found in element.iter() if name in found.get("class", "").split()]


def text(element):
    return " ".join(element.itertext())


def colours(element):
    return [rect.get("fill") for rect in element.iter("rect") if rect.get("fill")]


def test_a_wrong_cut_gives_each_replica_every_colour():
    page = parse(reports.LSTM)
    (row,), (output,) = find(page, "input"), find(page, "output")
    each = [colours(lane) for lane in find(row, "lane")]
    assert len(set(each[0])) == 10 and each == [each[0]] * 3
    assert len(find(row, "cut")) == 2
    for words in ("batch axis: 1 (measured)", "cut on axis 0", "a sliver of every sample", "non-batch-split"):
        assert words in text(row)
    joined, single = find(output, "versus")[0].iter("svg")
    assert colours(joined) == each[0] * 3 and colours(single) == each[0]
    assert float(joined.get("height")) == 3 * float(single.get("height"))
    assert "≠" in text(output) and "is-error" in output.get("class")


@pytest.mark.parametrize(("shape", "dim"), [((10,), 0), ((10, 6, 2), 0), ((6, 10, 2), 1), ((6, 10), -1)])
def test_a_right_cut_deals_the_colours_out(shape, dim):
    page = parse(of_call(tensor("args[0]", shape, 3, dim, dim), tensor("output", shape, 3, dim, dim), dim=dim))
    for row in (*find(page, "input"), *find(page, "output")):
        each = [colours(lane) for lane in find(row, "lane")]
        assert [len(held) for held in each] == [4, 4, 2]
        assert len({colour for held in each for colour in held}) == 10
    assert "whole samples" in text(page) and "same shape" in text(page) and "≠" not in text(page)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 8), st.data())
def test_chunks_hold_the_samples_that_torch_gives_them(shape, replicas, data):
    dim, batch = (data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2))
    numbers = torch.ones(shape, dtype=torch.long).cumsum(batch) - 1
    pieces = numbers.chunk(replicas, dim)
    record = TensorRecord("args[0]", tuple(shape), "int64", tuple(tuple(p.shape) for p in pieces), batch, "measured")
    layout = blocks.of_input(record, dim)
    assert [list(block.samples) for block in layout.chunks] == [piece.unique().tolist() for piece in pieces]
    assert [block.rows for block in layout.whole] == [piece.shape[dim] for piece in pieces]


def test_a_cut_that_is_not_at_dim_is_read_from_the_shapes():
    page = parse(of_call(tensor("args[0]", (6, 10, 2), 2, batch_dim=1, dim=1), dim=0))
    assert "cut on axis 1" in text(page) and "whole samples" in text(page)


def test_odd_tensors_are_called_what_they_are():
    page = parse(reports.ODD)
    scalar, empty, dropped, unsplit, missing = find(page, "input")
    assert "No chunks were seen" in text(scalar) and "cut on" not in text(scalar)
    assert find(empty, "hollow") and not colours(empty) and "cut on" not in text(empty)
    assert "Dropped: 1 of the 5 rows" in text(dropped) and len(colours(find(dropped, "dropped")[0])) == 1
    assert "each replica gets all of it" in text(unsplit) and "batch axis: unknown" in text(unsplit)
    assert not find(unsplit, "cut") and not colours(unsplit)
    assert [text(lane) for lane in find(missing, "lane")] == ["(1, 5)", "missing", "idle"]
    gathered_scalar, ragged, squeezed, unmeasured = find(page, "output")
    assert "≠" in text(gathered_scalar) and "≠" in text(squeezed)
    narrow, wide = (float(svg.get("width")) for svg in find(ragged, "lanes")[0].iter("svg"))
    assert narrow < wide and "no result" in text(ragged)
    assert "not known" in text(unmeasured) and "same shape" not in text(unmeasured)


def test_the_faulty_one_of_many_tensors_is_drawn_and_the_rest_are_listed():
    many = reports.sound(8, 64, 25)
    found = Finding("unexpected-concat", "error", "m", "output['hidden_states'][21]")
    page = parse(replace(many, findings=(found,)))
    assert [text(row).split()[0] for row in find(page, "output") if find(row, "rule")] == [found.path]
    assert all(record.path in text(page) for record in (*many.inputs, *many.outputs))


def test_a_finding_marks_the_tensors_inside_its_container_and_no_namesake():
    records = [tensor(path, (4,), 2) for path in ("args[1].x", "args[1][0]", "args[10]")]
    page = parse(of_call(*records, findings=[Finding("unsplit-input", "error", "m", "args[1]")]))
    assert [bool(find(row, "rule")) for row in find(page, "input")] == [True, True, False]


def test_of_many_replicas_the_unusual_are_drawn():
    page = parse(reports.sound(256, 801))  # 200 chunks of 4, one of 1, and 55 idle replicas
    lanes = {lane.get("data-lane"): text(lane) for lane in find(find(page, "input")[0], "lane")}
    assert len(lanes) == 8 and "8 of the 256 replicas" in text(page)
    assert lanes["replica 200"] == "(1, 3, 224, 224)" and lanes["replica 255"] == "idle"


def test_the_page_is_bounded_and_a_faulty_call_comes_first():
    calls = reports.sound(256, 1024, 25).calls * 999 + reports.LSTM.calls
    results = Results(reports.LSTM.findings, calls)
    assert len(html.page(results)) < 1_000_000
    page = parse(results)
    assert "sliver" in text(find(page, "call")[0]) and "More kinds of call: 992" in text(page)


@pytest.mark.parametrize("world", [2, 64])
def test_ranks_stand_side_by_side(world):
    short = world // 2
    page = parse(reports.ranks(world, [replace(reports.UNEVEN, ranks=(short,))]))
    (counts,) = find(page, "counts")
    lanes = {lane.get("data-lane"): text(lane) for lane in find(counts, "lane")}
    assert lanes["rank 0"] == "8 calls" and lanes[f"rank {short}"] == "5 calls uneven-steps"
    assert f"Net on {world} ranks, train mode" in text(page)


def test_a_device_comparison_is_not_drawn_as_a_split():
    words = text(parse(reports.GALLERY["devices"]))
    assert "operation by operation" in words and "(4, 6)" in words and "(4, 3)" in words
    assert "replica" not in words and "rank" not in words


def test_findings_skips_and_layers_follow_the_picture():
    where = Location("net.py", 14, "Net.forward", "y = x < 3")
    found = Finding("cross-sample-op", "error", "mixed", None, "head", where, ("first note",), "do this", ranks=(1,))
    results = replace(
        reports.LSTM,
        findings=(found,),
        not_checked=(NotChecked("gradients", "no parameters"),),
        layers=(Layer("rnn", "LSTM", 1, (2, 10, 2), None, 1234),),
    )
    words = text(parse(results))
    expected = ["one device", "error[cross-sample-op]", "net.py:14 in Net.forward, module head, rank 1", "y = x < 3"]
    expected += ["first note", "do this", "no parameters", "LSTM", "1,234"]
    positions = [words.index(part) for part in expected]
    assert positions == sorted(positions)


def test_an_empty_report_is_no_pass():
    page = parse(Results())
    assert "nothing was audited" in text(page) and not find(page, "is-ok")


@given(st.text(st.characters() | st.sampled_from("<>&\"'\ud800\x00\u202e"), min_size=1, max_size=12))
def test_names_never_change_the_structure(name):
    def structure(results):
        return [(element.tag, element.get("class"), sorted(element.keys())) for element in parse(results).iter()]

    assert structure(reports.named(name)) == structure(reports.named("plain"))
    assert b"\x00" not in html.page(reports.named(name)).encode()


_shapes = st.none() | st.lists(st.integers(-1, 5) | st.just(2**63), max_size=3).map(tuple)
_axes = st.integers(-4, 4)
_records = st.builds(
    TensorRecord,
    st.just("args[0]"),
    _shapes,
    st.just("float32"),
    st.lists(_shapes, max_size=4).map(tuple),
    st.none() | _axes,
    one_device_shape=_shapes,
)
_several = st.lists(_records, max_size=3).map(tuple)
_runners = st.sampled_from(["emulated", "real", "virtual", "ddp", "devices"])
_counts = st.integers(-1, 9) | st.just(10**9)


@given(
    st.lists(
        st.builds(Call, st.just("Net"), _several, _several, _counts, st.none() | _counts, _runners, _counts, _axes)
    )
)
def test_any_saved_report_can_be_drawn(calls):
    page = parse(Results(calls=tuple(calls)))
    assert all(0 < float(svg.get(side)) <= 130 for svg in page.iter("svg") for side in ("width", "height"))


def test_a_real_report_draws_itself():
    class TimeMajor(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(2, 10)

        def forward(self, x):
            return self.rnn(x)[1][0][0]

    report = dpaudit.audit(TimeMajor(), torch.randn(6, 10, 2), replicas=3, layers=True)
    assert report._repr_html_() in report.to_html()
    assert dpaudit.Report.from_json(report.to_json()).to_html() == report.to_html()
    for words in ("a sliver of every sample", "(30, 10)", "return self.rnn(x)[1][0][0]", "LSTM"):
        assert words in text(parse(report))
