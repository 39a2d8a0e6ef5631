"""Draw docs/study.svg from the README's study. The task is its typical one, not a pick."""

import argparse
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from common import REPOSITORY

from quickstudy.report import study as figures
from quickstudy.report.markup import tag
from quickstudy.report.plot import GREY, RED, Plot, canvas, label
from quickstudy.report.subjects import Study, read_study
from quickstudy.runs.storage.folder import RunFolder

WIDTH, HEIGHT, PANEL, TOP = 860, 320, 420, 26
TEXT = "#757e89"  # as far from white as from a dark page


def picture(study: Study) -> Element:
    colours, findings = figures.colours_of(study.result), study.findings
    power = next(sweep for sweep in findings.sweeps if sweep.name == "power")
    trace, plot = findings.traces[0], Plot("step", "kelvin")
    plot.line(trace.steps["belief"], trace.set_points["temperature"], GREY, 1)
    plot.level(*trace.limits["temperature"] * 3, RED)
    for name, values in reversed(trace.columns["temperature"].items()):
        plot.line(trace.steps[name], values, colours[name], 1.6)
    sweep = figures.sweep_figure(power, colours).find(".//svg")
    charts = {
        "A typical oven, its set-point in grey, and the limit": plot.svg(),
        "Heater's power in W, with the trained range in grey": sweep,
    }
    parts = [tag("title", f"belief beside a tuned PI controller on {study.result.env}")]
    for left, (title, chart) in zip((0, WIDTH - PANEL), charts.items(), strict=True):
        chart.attrib |= {"x": str(left), "y": str(TOP), "width": str(PANEL), "height": "262"}
        parts += [label(title, left, 16, "start", font_size=13, font_weight=600), chart]
    for number, name in enumerate(power.returns):
        x = 270 + 90 * number
        parts.append(tag("circle", cx=x, cy=HEIGHT - 13, r=5, fill=colours[name]))
        parts.append(label(name, x + 10, HEIGHT - 8, "start", font_size=14))
    svg = canvas(WIDTH, HEIGHT, *parts)
    svg.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "width": str(WIDTH), "color": TEXT}
    svg.set("font-family", "system-ui, sans-serif")
    return svg


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study")
    parser.add_argument("--out", type=Path, default=REPOSITORY / "docs" / "study.svg")
    arguments = parser.parse_args()
    drawn = picture(read_study(RunFolder(arguments.study)))
    arguments.out.write_text(tostring(drawn, "unicode") + "\n", encoding="utf-8")
