"""Builds HTML. Every string is escaped unless it is ``Markup``, so that users' names stay text."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

_MOST_ROWS = 300

Content = str | None | Iterable["Content"]


class Markup(str):
    """A string of HTML that we built, which is not escaped again."""


def tag(selector: str, /, *content: Content, **attributes: str | float) -> Markup:
    """Return an element, named as in CSS: ``tag("p.where", text)``."""
    name, *classes = selector.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    texts = {key: value if isinstance(value, str) else f"{round(value, 1):g}" for key, value in attributes.items()}
    written = "".join(f' {key}="{_html(text)}"' for key, text in texts.items())
    return Markup(f"<{name}{written}>{_html(content)}</{name}>")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    """Return a scrollable table, cut short if it has very many rows."""
    rows = iter(rows)
    body = [tag("tr", (tag("td", cell) for cell in row)) for row in islice(rows, _MOST_ROWS)]
    rest = sum(1 for _ in rows)
    return tag(
        "div.scrolls",
        tag("table", tag("thead", tag("tr", (tag("th", header) for header in headers))), tag("tbody", body)),
        tag("p.aside", f"{rest} more are in the JSON report") if rest else None,
    )


def _html(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        # Lone surrogates cannot be written to a file, and control characters can hide or reorder text.
        return escape("".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in content))
    return "".join(map(_html, content or ()))
