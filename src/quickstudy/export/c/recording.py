"""The steps that the C's self-test repeats, worked out by NumPy."""

from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.core.spaces import Box, Choices
from quickstudy.export.c.operators import evaluated
from quickstudy.export.ports import Port
from quickstudy.export.step import Step
from quickstudy.nets.normalizer import Normalizer

STEPS, SECOND_EPISODE = 6, 4
MULTIPLIER, INCREMENT = 1664525, 1013904223  # of the C's random numbers (Press et al. 1992)


class Recording(NamedTuple):
    rows: np.ndarray  # the observation, the reward and the action
    examples: dict[str, np.ndarray]  # of every value in the graph


def observed_ports(step: Step) -> dict[str, Port]:
    """What the C's `observation` holds, in order."""
    return {k: x for k, x in step.inputs.items() if x.path[0] in ("observation", "action_mask")}


def recorded(step: Step, actor: Any) -> Recording:
    """On inputs like those of training, so that no layer is saturated."""
    rng, ports, rows, random = np.random.default_rng(0), observed_ports(step), [], 0
    nodes, memory = step.graph.nodes_for(list(step.outputs)), np.zeros(step.inputs["memory"].size)
    observations, rewards = _scale(actor, "observations", "normalizer"), _scale(actor, "rewards")
    for number in range(STEPS):
        feed: dict[str, Any] = {"memory": memory, "first": number in (0, SECOND_EPISODE)}
        start = 0
        for name, port in ports.items():
            feed[name] = _typical(port, observations, start, rng)
            start += port.space.size if port.space else 0
        feed["reward"] = _typical(Port((), (), float, Box((), (), (), "")), rewards, 0, rng)
        feed["noise"] = []
        for _ in range(step.inputs["noise"].size if "noise" in step.inputs else 0):
            random = (random * MULTIPLIER + INCREMENT) % 2**32
            feed["noise"].append((random >> 8) / 2**24)
        feed = {name: np.asarray(value, np.float32) for name, value in feed.items()}
        values = evaluated(nodes, step.graph.constants | feed)
        memory = values["next_memory"]
        rows.append(np.concatenate([values[x].ravel() for x in (*ports, "reward", "action")]))
    return Recording(np.array(rows), values)


def _scale(actor: Any, *names: str) -> Normalizer | None:
    leaves = jax.tree.leaves_with_path(actor, lambda x: isinstance(x, Normalizer))
    named = (x for path, x in leaves if path and getattr(path[-1], "name", "") in names)
    return next((x for x in named if isinstance(x, Normalizer)), None)


def _typical(port: Port, scale: Normalizer | None, start: int, rng: np.random.Generator) -> Any:
    if port.space is None or "action_mask" in port.path:
        return np.ones(port.shape)
    if isinstance(port.space, Choices):
        return (rng.integers(port.space.counts) + port.space.starts).reshape(port.shape)
    values, span = 0.3 * rng.standard_normal(port.size), slice(start, start + port.size)
    if scale is not None and span.stop <= len(scale.mean):
        values = scale.mean[span] + values * np.sqrt(scale.variance[span])
    return np.reshape(values, port.shape)
