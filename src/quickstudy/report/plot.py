"""A chart, as SVG. Its text takes the colour of its surroundings."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import ArrayLike

from quickstudy.report.markup import tag

# All are of middle lightness, so they show on white and on black.
BLUE, ORANGE, GREEN, RED, GREY = "#2f81f7", "#dd7d12", "#1f9d6b", "#e5534b", "#848d97"
_SERIES = (BLUE, ORANGE, GREEN, "#a371f7", RED, "#17a2b8", "#d65db1", "#9a9420")

Place = Callable[[Any, Any], tuple[Any, Any]]

_WIDTH, _HEIGHT = 400, 250
_RIGHT, _TOP, _BOTTOM = 390, 8, 208
_LETTER = 7.5  # a digit's width, in a wide font


def series_colour(number: int) -> str:
    return _SERIES[number % len(_SERIES)]


def polyline(x: ArrayLike, y: ArrayLike, colour: str, width: float = 2, **style: Any) -> Element:
    style |= {"stroke_width": width, "stroke_linejoin": "round", "stroke_linecap": "round"}
    return tag("polyline", points=_points(x, y), fill="none", stroke=colour, **style)


def label(text: str, x: float, y: float, anchor: str = "middle", **style: Any) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill="currentColor", **style)


def canvas(width: int, height: int, *parts: Element) -> Element:
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", font_size=12)


class Plot:
    """Add marks in the data's units. `svg` fits the axes around them."""

    def __init__(
        self,
        x_title: str,
        y_title: str,
        *,
        x_ticks: Sequence[float] | None = None,
        x_texts: Sequence[str] | None = None,
        log_x: bool = False,
    ) -> None:
        self._titles, self._x_ticks, self._log_x = (x_title, y_title), x_ticks, log_x
        self._x_texts, self._floor = x_texts, -math.inf
        self._left = 0.0  # `svg` makes room for the labels
        self._x: list[float] = []
        self._y: list[float] = []
        self._marks: list[Callable[[Place], Element]] = []

    def line(self, x: ArrayLike, y: ArrayLike, colour: str, width: float = 2) -> None:
        if np.size(x) == 1:
            self.dots(x, y, colour)
        else:
            self._add(x, y, lambda at: polyline(*at(x, y), colour, width))

    def band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str) -> None:
        xs, ys = np.append(x, np.flip(x)), np.append(low, np.flip(high))
        style: dict[str, Any] = {"fill": colour, "opacity": 0.18}
        self._add(xs, ys, lambda at: tag("polygon", points=_points(*at(xs, ys)), **style))

    def dots(
        self, x: ArrayLike, y: ArrayLike, colour: str, radius: float = 3.5, opacity: float = 1
    ) -> None:
        def draw(at: Place) -> Element:
            dots = (tag("circle", cx=a, cy=b, r=radius) for a, b in zip(*at(x, y), strict=True))
            return tag("g", *dots, fill=colour, fill_opacity=opacity)

        self._add(x, y, draw)

    def level(self, mean: float, low: float, high: float, colour: str) -> None:
        """A dashed line across the chart, in its interval."""

        def draw(at: Place) -> Element:
            y, bottom, top = at([], [mean, low, high])[1]
            band = _box(self._left, _RIGHT, top, bottom, fill=colour, opacity=0.14)
            return tag(
                "g", band, polyline([self._left, _RIGHT], [y, y], colour, stroke_dasharray="5 5")
            )

        self._add([], [low, high], draw)

    def span(self, low: float, high: float, colour: str) -> None:
        """Shade a range of x."""

        def draw(at: Place) -> Element:
            left, right = at([low, high], [])[0]
            style: dict[str, Any] = {"fill_opacity": 0.1, "stroke": colour, "stroke_opacity": 0.5}
            return _box(left, max(right, left + 1), _TOP, _BOTTOM, fill=colour, **style)

        self._add([low, high], [], draw)

    def include(self, x: Sequence[float] = (), y: Sequence[float] = ()) -> None:
        self._x += x
        self._y += y

    def floor(self, y: float) -> None:
        """Values below `y` are drawn on the axis."""
        self._floor = y

    def svg(self) -> Element:
        log_x = self._log_x and min(self._x) > 0
        warp: Callable[[Any], Any] = np.log10 if log_x else np.asarray
        x_range, y_range = _padded(warp(self._x)), _padded(np.maximum(self._y, self._floor))
        y_ticks = round_ticks(*y_range)
        y_texts = _tick_texts(y_ticks)
        self._left = left = 26 + _LETTER * max(map(len, y_texts))

        def at(x: Any, y: Any) -> tuple[Any, Any]:
            across = np.interp(warp(x), x_range, (left, _RIGHT))
            return across, np.interp(y, y_range, (_BOTTOM, _TOP))

        x_ticks = self._x_ticks
        if x_ticks is None:
            x_ticks = _log_ticks(*x_range) if log_x else round_ticks(*x_range)
        across, up = at(x_ticks, y_ticks)
        x_texts = [f"{x:g}" for x in x_ticks] if log_x else _tick_texts(x_ticks)
        x_texts = [text[:12] for text in self._x_texts or x_texts]
        middle = (_TOP + _BOTTOM) // 2
        return canvas(
            _WIDTH,
            _HEIGHT,
            *(polyline([left, _RIGHT], [y, y], GREY, 1, opacity=0.2) for y in up),
            *(polyline([x, x], [_BOTTOM, _BOTTOM + 4], GREY, 1) for x in across),
            polyline([left, _RIGHT], [_BOTTOM, _BOTTOM], GREY, 1),
            *(label(text, x, _BOTTOM + 17) for text, x in zip(x_texts, across, strict=True)),
            *(label(text, left - 6, y + 4, "end") for text, y in zip(y_texts, up, strict=True)),
            label(self._titles[0], (left + _RIGHT) / 2, _HEIGHT - 6),
            label(self._titles[1], -middle, 12, transform="rotate(-90)"),
            *(draw(at) for draw in self._marks),
        )

    def _add(self, x: ArrayLike, y: ArrayLike, draw: Callable[[Place], Element]) -> None:
        self.include(np.ravel(x).tolist(), np.ravel(y).tolist())
        self._marks.append(draw)


def round_ticks(low: float, high: float, smallest_step: float = 0) -> list[float]:
    rough = max((high - low) / 7, smallest_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high - low < 1:
        return round_ticks(10**low, 10**high)
    if high - low > 2.5:
        return [10**power for power in round_ticks(low, high, 1)]
    ticks = (n * 10.0**power for power in range(math.floor(low), math.ceil(high)) for n in (1, 3))
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _tick_texts(ticks: Sequence[float]) -> list[str]:
    largest = max(map(abs, ticks), default=0)
    units = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))
    _, unit, suffix = next(each for each in units if largest >= each[0])
    return [f"{x / unit:.6g}{suffix}".replace("-", "−") if x else "0" for x in ticks]


def _padded(values: Iterable[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    size = max(abs(low), abs(high))
    margin = 0.04 * (high - low) if high - low > max(1e-4 * size, 1e-30) else max(0.1 * size, 1)
    return low - margin, high + margin


def _box(left: float, right: float, top: float, bottom: float, **style: Any) -> Element:
    return tag("rect", x=left, y=top, width=right - left, height=bottom - top, **style)


def _points(x: ArrayLike, y: ArrayLike) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(np.ravel(x), np.ravel(y), strict=True))
