"""Draw docs/adaptation.svg from a run of `quickstudy train maml navigation`.

The goals are the first four of the evaluation, and are not picked.
"""

import argparse
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from common import REPOSITORY, SCORING_SEED

from quickstudy.cli.run_options import open_run
from quickstudy.evaluation.held_out import EvalOptions
from quickstudy.report.adaptation import curve_chart, run_curves
from quickstudy.report.markup import tag
from quickstudy.report.measuring import Measured, measure
from quickstudy.report.paths import task_drawings
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, canvas, label

WIDTH, HEIGHT, PANEL, GAP, TOP = 860, 384, 154, 8, 30
CHART_LEFT = 2 * PANEL + GAP + 36
TEXT = "#757e89"  # as far from white as from a dark page


def placed(drawing: Element, x: int, y: int, width: int, height: int) -> Element:
    drawing.attrib |= {"x": str(x), "y": str(y), "width": str(width), "height": str(height)}
    return drawing


def key(entries: list[tuple[str, str]], x: float) -> list[Element]:
    parts = []
    for name, colour in entries:
        parts.append(tag("circle", cx=x + 5, cy=HEIGHT - 17, r=5, fill=colour))
        parts.append(label(name, x + 15, HEIGHT - 12, "start", font_size=14))
        x += 34 + 7.4 * len(name)
    return parts


def picture(measured: Measured) -> Element:
    summary, step = measured.main.summary, PANEL + GAP
    drawings = task_drawings(measured.trails, measured.main.tasks, 4)
    curves, heading = run_curves(measured), {"font_size": 15, "font_weight": 600}
    title = f"Return on {summary.tasks} held-out goals, with 95% intervals"
    svg = canvas(
        WIDTH,
        HEIGHT,
        tag("title", f"{summary.algorithm} on {summary.env}, before and after adapting"),
        label("Paths to four hidden goals", 0, 16, "start", **heading),
        *(
            placed(drawing, step * (number % 2), TOP + step * (number // 2), PANEL, PANEL)
            for number, drawing in enumerate(drawings)
        ),
        *key([("before", ORANGE), ("after adapting", BLUE), ("goal", GREEN)], 0),
        label(title, CHART_LEFT + 8, 16, "start", **heading),
        placed(curve_chart(curves, True), CHART_LEFT, TOP, WIDTH - CHART_LEFT, 2 * PANEL + GAP),
        *key(
            [("adapting", BLUE), ("without adapting", ORANGE), ("random play", GREY)],
            CHART_LEFT + 60,
        ),
    )
    svg.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "width": str(WIDTH), "color": TEXT}
    svg.set("font-family", "system-ui, sans-serif")
    return svg


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--out", type=Path, default=REPOSITORY / "docs" / "adaptation.svg")
    arguments = parser.parse_args()
    agent, family, layout = open_run({"run": arguments.run})
    if family.name != "navigation" or not agent.algorithm.plan(agent.spec).stages:
        parser.error("Give a run of `quickstudy train maml navigation`.")
    measured = measure(agent, family, family, EvalOptions(seed=SCORING_SEED), layout)
    arguments.out.write_text(tostring(picture(measured), "unicode") + "\n", encoding="utf-8")
    print(f"{measured.main.summary}\nWrote {arguments.out}, {arguments.out.stat().st_size:,} bytes")
