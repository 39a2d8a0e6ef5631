"""The report's drawings of an agent's paths, on the built-in 2D families and for each skill."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.core.family import Family
from quickstudy.core.tasks import Task
from quickstudy.core.types import Rollout
from quickstudy.extras.families.navigation import Navigation, PointGoal
from quickstudy.extras.families.rover import Gather, Maze, Rover
from quickstudy.report.markup import Parts, brief, figure, grid, legend, tag
from quickstudy.report.plot import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Plot,
    canvas,
    polyline,
    series_colour,
)

SIDE = 200  # of a drawing

_MOST_TASKS, _EPISODES, _MOST_POINTS, _MOST_SKILLS = 8, 3, 200, 16
# These families' observations begin with the position. A subclass's need not.
_PLANAR_FAMILIES = (Navigation, PointGoal, Rover, Maze, Gather)
_GROUND, _WALL, _MAZE_END = (
    np.array([(left, low), (right, low), (right, high), (left, high)])
    for (left, low), (right, high) in (Maze.ground, Maze.wall, Maze.end)
)
_MAZE_WALLS = np.concatenate([_GROUND, _WALL[::-1]])
_GATHER_WALLS = Gather.half_width * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


class Trail(NamedTuple):
    places: np.ndarray  # [steps + 1, 2]
    rewards: np.ndarray


class Trails:
    """Keeps a few of the scored episodes, by stage and then by task."""

    def __init__(self, family: Family) -> None:
        self.kind: Any = family.env_class
        self.stages: dict[int, list[list[Trail]]] = {}
        self._episodes = _EPISODES if family.varies else _MOST_TASKS

    def keep(self, stage: int, rollout: Rollout, episode: int) -> None:
        if self.kind not in _PLANAR_FAMILIES:
            return
        kept, (tasks, slots) = self.stages.setdefault(stage, []), rollout.valid.shape[:2]
        for task in range(min(tasks, _MOST_TASKS - len(kept))):
            shown = range(min(slots, self._episodes))
            kept.append([_trail(rollout, (task, slot), episode) for slot in shown])


def _task_drawings(trails: Trails, tasks: Sequence[Task]) -> list[Element]:
    """A drawing for each of the first tasks, with the paths before and after adaptation."""
    after = trails.stages[max(trails.stages)][:_MOST_TASKS]
    before = trails.stages[0][:_MOST_TASKS] if len(trails.stages) > 1 else [[] for _ in after]
    goals = [np.reshape(task.get("goal", ()), (-1, 2)) for task in tasks[: len(after)]]
    if trails.kind is Gather:  # each episode has apples of its own
        after = [[trail] for own in after for trail in own][:_MOST_TASKS]
        before, goals = [[] for _ in after], goals[:1] * len(after)
    walls = {Maze: _MAZE_WALLS, Gather: _GATHER_WALLS}.get(trails.kind, np.zeros((0, 2)))
    view = _View([walls, *goals, *(trail.places for own in before + after for trail in own)])

    drawings = []
    for earlier, later, goal in zip(before, after, goals, strict=True):
        marks = [view.outline(walls, fill="none", stroke=GREY, stroke_width=2)] * bool(len(walls))
        if trails.kind is Maze:
            marks.append(view.outline(_MAZE_END, fill=GREEN, opacity=0.25))
        marks += [view.path(trail.places, ORANGE, 0.6) for trail in earlier]
        marks += [view.path(trail.places, BLUE, 0.85) for trail in later]
        if trails.kind is Gather:
            places, rewards = later[0].places[1:], later[0].rewards
            marks += view.dots(places[rewards > 0], r=4, fill=GREEN)
            marks += view.dots(places[rewards < 0], r=4, fill=RED)
        marks += view.dots(later[0].places[:1], r=3, fill=GREY)
        marks += view.dots(goal, r=7, fill="none", stroke=GREEN, stroke_width=3)
        drawings.append(view.drawing(marks))
    return drawings


def trajectories(trails: Trails, tasks: Sequence[Task]) -> Parts:
    names = [("the agent", BLUE)]
    if len(trails.stages) > 1:
        names = [("before adapting", ORANGE), ("after adapting", BLUE)]
    names.append(("start", GREY))
    drawings = _task_drawings(trails, tasks)
    if trails.kind is Gather:
        names += [("an apple taken", GREEN), ("a bomb hit", RED)]
        titles = [f"Episode {number + 1}" for number in range(len(drawings))]
    elif "goal" in tasks[0]:
        names.append(("goal", GREEN))
        titles = [f"Goal {x:.2f}, {y:.2f}" for x, y in (task["goal"] for task in tasks)]
    else:
        names += [("the end that pays", GREEN)] * (trails.kind is Maze)
        titles = ["Paths"]
    figures = map(figure, titles, drawings)
    text = tag("p", "The first of the scored episodes, as they came, seen from above.")
    return [text, legend(names), grid(figures, "small" if len(drawings) > 1 else "single")]


def skill_trajectories(paths: list[list[np.ndarray]]) -> Parts:
    shown = [own[: _EPISODES + 2] for own in paths[:_MOST_SKILLS]]
    names = [(f"skill {number}", series_colour(number)) for number in range(len(shown))]
    coloured = [(x, colour) for own, (_, colour) in zip(shown, names, strict=True) for x in own]
    caption = "A few episodes of each, from where they began."
    caption += f" Only {len(shown)} of the {len(paths)} are drawn." * (len(shown) < len(paths))
    if (coordinates := paths[0][0].shape[1]) == 1:
        plot = Plot("step", "position")
        for places, colour in coloured:
            plot.line(_subsampled(np.arange(len(places))), _subsampled(places[:, 0]), colour, 1.2)
        drawing = plot.svg()
    else:
        view = _View([places[:, :2] for places, _ in coloured])
        drawing = view.drawing([view.path(x[:, :2], colour, 0.8) for x, colour in coloured])
        caption += f" The square is {brief(view.width)} wide."
        caption += " It shows the first two coordinates." * (coordinates > 2)
    return [grid([figure("Each skill's paths", drawing, legend(names), caption=caption)], "single")]


class _View:
    """A square that holds all the given places, with both axes to one scale."""

    def __init__(self, places: Sequence[np.ndarray]) -> None:
        every = np.concatenate(places)
        low, high = every.min(axis=0), every.max(axis=0)
        self._centre, self.width = (low + high) / 2, 1.12 * float((high - low).max()) or 1.0

    def path(self, places: np.ndarray, colour: str, opacity: float) -> Element:
        x, y = self._at(_subsampled(places)).T
        return polyline(x, y, colour, 1.2, opacity=opacity)

    def outline(self, corners: np.ndarray, **style: Any) -> Element:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in self._at(corners))
        return tag("polygon", points=points, **style)

    def dots(self, places: np.ndarray, **style: Any) -> list[Element]:
        return [tag("circle", cx=x, cy=y, **style) for x, y in self._at(places).tolist()]

    def drawing(self, marks: Sequence[Element]) -> Element:
        ground = tag("rect", width=SIDE, height=SIDE, rx=8, fill=GREY, opacity=0.1)
        return canvas(SIDE, SIDE, ground, *marks)

    def _at(self, places: np.ndarray) -> np.ndarray:
        return SIDE * (0.5 + (places - self._centre) * (1, -1) / self.width)


def _trail(rollout: Rollout, slot: tuple[int, int], episode: int) -> Trail:
    rows = rollout.valid[slot] & (np.cumsum(rollout.first[slot]) == episode + 1)
    places = [rollout.obs[slot][rows][:1, :2], rollout.final_obs[slot][rows][:, :2]]
    return Trail(np.concatenate(places), rollout.reward[slot][rows])


def _subsampled(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_POINTS)).round().astype(int)]
