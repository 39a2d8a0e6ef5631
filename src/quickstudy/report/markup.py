"""The parts of a page. They are elements, so a string can only ever become text."""

from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

Parts = list[Element]


def tag(name: str, /, *children: Element | str | None, **attributes: Any) -> Element:
    """`class_` and `stroke_width` stand for class and stroke-width. None is left out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{round(value, 2):g}" if isinstance(value, float) else str(value)
            element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def section(title: str, *parts: Element | None) -> Element:
    return tag("section", tag("h3", title), *parts)


def with_code(name: str, text: str, code: str | None, **attributes: Any) -> Element:
    return tag(name, text, code and " ", code and tag("code", code), **attributes)


def note(text: str, command: str | None = None) -> Element:
    """A remark on why something is left out, with the command that would supply it."""
    return with_code("p", text, command, class_="note")


def figure(title: str, drawing: Element, *below: Element | None, caption: str = "") -> Element:
    drawing.set("aria-label", title)
    text = tag("figcaption", caption) if caption else None
    return tag("figure", tag("h4", title), drawing, *below, text)


def grid(parts: Iterable[Element], size: str = "wide") -> Element:
    return tag("div", *parts, class_=f"grid {size}")


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Each entry is a name, and one of our own colours."""
    items = (tag("li", tag("i", style=f"background:{colour}"), name) for name, colour in entries)
    return tag("ul", *items, class_="legend")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    """A column without a title is dropped."""
    kept = [number for number, title in enumerate(titles) if title]
    head = tag("tr", *(tag("th", titles[number], scope="col") for number in kept))
    body = (tag("tr", *(tag("td", row[number]) for number in kept)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def brief(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"
