"""What the picture looks like, measured in Chromium."""

import pytest

from dpaudit.report import html
from tests.report import browser, reports

pytestmark = pytest.mark.skipif(not browser.CHROMIUM, reason="needs chromium")

VIEWS = [(360, "dark"), (770, "light"), (1000, "dark"), (1165, "dark"), (1280, "light")]
LAYOUT = """doc => {
    const all = selector => [...doc.querySelectorAll(selector)].filter(element => element.checkVisibility());
    const box = element => element.getBoundingClientRect();
    const style = element => doc.defaultView.getComputedStyle(element);
    const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3)
        .reduce((sum, value, i) => sum + [.2126, .7152, .0722][i] * ((value / 255 + .055) / 1.055) ** 2.4, .05);
    const behind = e =>
        style(e).backgroundColor.startsWith("rgba") ? behind(e.parentElement) : style(e).backgroundColor;
    const texts = all(".dpaudit *").filter(e => [...e.childNodes].some(node => node.nodeType == 3 && node.data.trim()));
    const contrast = e => Math.exp(Math.abs(Math.log(luminance(style(e).color) / luminance(behind(e)))));
    return {
        width: doc.documentElement.scrollWidth,
        pictureHeight: Math.max(0, ...all(".picture").map(element => box(element).height)),
        spilled: all(".lane, .before, .after").filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML),
        narrowestLane: Math.min(99, ...all(".lane").map(lane => box(lane).width)),
        smallestBlock: Math.min(99, ...all("svg").map(svg => Math.min(box(svg).width, box(svg).height))),
        smallestFont: Math.min(...texts.map(element => parseFloat(style(element).fontSize))),
        contrast: Math.min(...texts.map(contrast)),
        isDark: luminance(behind(doc.querySelector("h1"))) < .2,
        fetched: doc.defaultView.performance.getEntriesByType("resource").length,
    };
}"""


@pytest.fixture(scope="module")
def layouts():
    keys = [(name, *view) for name in reports.GALLERY for view in VIEWS]
    frames = [(html.page(reports.GALLERY[name]), width, scheme) for name, width, scheme in keys]
    return dict(zip(keys, browser.measure(frames, LAYOUT), strict=True))


@pytest.mark.parametrize(("width", "scheme"), VIEWS)
@pytest.mark.parametrize("name", reports.GALLERY)
def test_it_fits_and_is_legible(layouts, name, width, scheme):
    seen = layouts[name, width, scheme]
    assert seen["width"] <= width
    assert seen["spilled"] == []
    assert seen["narrowestLane"] >= 68
    assert seen["smallestBlock"] >= 5 and seen["smallestFont"] >= 11
    assert seen["contrast"] >= 4.5
    assert seen["isDark"] == (scheme == "dark")
    assert seen["fetched"] == 0


def test_fifty_tensors_leave_the_findings_within_reach(layouts):
    assert layouts["8 replicas, 50 tensors", 1280, "light"]["pictureHeight"] < 1400


def test_markup_in_names_is_shown_as_written():
    name = """"'></style></title><b id="made">&amp;</b><script>document.title = "ran"</script>"""
    results = reports.named(name)
    pages = [(page, 900, "light") for page in (html.page(results), html.fragment(results))]
    probe = "doc => [doc.querySelectorAll('#made, script').length, doc.querySelector('.path code').textContent]"
    assert browser.measure(pages, probe) == [[0, name], [0, name]]


def test_a_notebook_and_the_fragment_leave_each_other_alone():
    fragment = html.fragment(reports.named("x"))
    cell = '<div id="cell"><h1>a</h1><p class="aside is-error">b</p><pre>c</pre><table><td class="lane">d</table></div>'
    theme = "<style>.output-area td, .output-area h1 { padding: 40px; color: lime } .input { margin: 50px }</style>"
    probe = """doc => ["#cell *", ".dpaudit :is(td, h1, .input)"].map(selector =>
        [...doc.querySelectorAll(selector)].map(e => {
            const { color, font, padding, margin, display, backgroundColor } = doc.defaultView.getComputedStyle(e);
            return [color, font, padding, margin, display, backgroundColor];
        }))"""
    pages = [cell, cell + fragment, f'{theme}<div class="output-area">{fragment}</div>']
    alone, beside, themed = browser.measure([(page, 900, "light") for page in pages], probe)
    assert alone[0] and alone[0] == beside[0]
    assert beside[1] and beside[1] == themed[1]


def test_a_notebooks_theme_overrules_the_systems():
    fragment = html.fragment(reports.LSTM)
    pages = [
        (f'<body data-jp-theme-light="false">{fragment}', 900, "light"),
        (f'<body class="vscode-light">{fragment}', 900, "dark"),
    ]
    assert [seen["isDark"] for seen in browser.measure(pages, LAYOUT)] == [True, False]
