"""Builds the charts' SVG, in which every string is escaped unless it was built here."""

import html
from collections.abc import Iterable

from markupsafe import Markup

from parallelx.reporting.text import one_line, printable


def join(*children: object) -> Markup:
    """Concatenate markup, text and iterables of either. None is skipped."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(join(*child))
        elif child is not None:
            parts.append(html.escape(printable(child)))
    return Markup("".join(parts))


def tag(selector: str, *children: object, **attributes: object) -> Markup:
    """`tag("td.number", 3, data_row=2)` is `<td class="number" data-row="2">3</td>`."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    rendered = "".join(
        f' {key.replace("_", "-")}="{html.escape(one_line(round(value, 1) if isinstance(value, float) else value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{rendered}>{join(*children)}</{name}>")
