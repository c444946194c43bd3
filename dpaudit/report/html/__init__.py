"""Renders a report as HTML: the findings, then a picture of each split. It needs no script and no network.

``pictures.py`` chooses the calls to draw, each with ``split_picture.py`` or ``rank_picture.py``. Those lay tensors out
as ``blocks.py`` in ``lanes.py``, and ``svg.py`` draws them. ``mesh_picture.py`` draws shards, ``curves.py`` the
steps of a comparison, and ``memory_picture.py`` a forecast. All HTML is built by ``markup.py``.
"""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from dpaudit.report import summary, wording
from dpaudit.report.html import curves, memory_picture, mesh_picture, pictures
from dpaudit.report.html.markup import Markup, table, tag
from dpaudit.report.records import Finding, Layer, Results

_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="color-scheme" content="light dark">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    "<style>body { margin: 0 auto; max-width: 1240px; background: light-dark(#fff, #16191f) }</style>"
)


def page(results: Results) -> str:
    """Return a whole HTML document."""
    head = tag("head", _HEAD, tag("title", summary.headline(results)))
    return f"<!doctype html>\n{tag('html', head, tag('body', Markup(fragment(results))), lang='en')}\n"


def fragment(results: Results) -> str:
    """Return one element for a notebook, whose styles reach nothing outside it."""
    style = Markup(files(__name__).joinpath("report.css").read_text(encoding="utf-8"))
    # Without the last two classes, a notebook would typeset a name between dollar signs as mathematics.
    return str(tag("div.dpaudit.tex2jax_ignore.mathjax_ignore", tag("style", style), _sections(results)))


def _sections(results: Results) -> Iterator[Markup]:
    lines = filter(None, [summary.compared(results), *summary.coverage(results)])
    title = tag("h1", summary.headline(results))
    yield tag(f"header.is-{summary.mood(results)}", title, (tag("p", line) for line in lines))
    if results.findings:
        several_models = len({call.model for call in results.calls}) > 1
        yield tag("section", tag("h2", "Findings"), (_finding(finding, several_models) for finding in results.findings))
    for heading, skips in summary.not_checked(results):
        items = (tag("li", tag("b", skip.what), f": {skip.reason}") for skip in skips)
        yield tag("section", tag("h2", heading.capitalize()), tag("ul", items))
    if results.memory:
        yield from memory_picture.sections(results.memory)
    if results.steps:
        yield curves.section(results.steps)
    yield from pictures.of_calls(results)
    yield from (mesh_picture.section(call) for call in results.calls if call.parameters)
    if results.layers:
        yield tag("section", tag("h2", "Layers, for one chunk"), _layers(results.layers))
    for heading, paths in summary.file_changes(results):
        yield tag("section", tag("h2", heading.capitalize()), tag("ul", (tag("li", path) for path in paths)))
    if made_by := summary.made_by(results):
        yield tag("footer", tag("p.aside", made_by))


def _finding(finding: Finding, name_model: bool) -> Markup:
    location = finding.location
    model = f"model {finding.model}" if name_model and finding.model else ""
    where = ", ".join(filter(None, [str(location or ""), model, finding.context]))
    remarks = [("note", note) for note in finding.all_notes] + ([("help", finding.help)] if finding.help else [])
    return tag(
        f"article.is-{finding.severity}",
        tag("h3", tag("span.rule", f"{finding.severity}[{finding.rule}]"), " ", finding.message),
        tag("p.where", where) if where else None,
        tag("pre", tag("span.number", str(location.line)), location.source) if location and location.source else None,
        tag("dl", ((tag("dt", label), tag(f"dd.{label}", words)) for label, words in remarks)) if remarks else None,
    )


def _layers(layers: Sequence[Layer]) -> Markup:
    rows = (
        (
            tag("span", layer.name, style=f"padding-left:{layer.depth}em"),
            layer.kind,
            wording.shape(layer.input_shape),
            wording.shape(layer.output_shape),
            f"{layer.parameters:,}",
        )
        for layer in layers
    )
    return table(["layer", "type", "input", "output", "parameters"], rows)
