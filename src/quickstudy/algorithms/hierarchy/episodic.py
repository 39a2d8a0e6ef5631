"""What skills and their manager share: TRPO on whole episodes, of a problem that they rewrite."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quickstudy.algorithms.actor_critic import stream
from quickstudy.algorithms.actor_critic.learner import memory_bytes
from quickstudy.algorithms.actor_critic.natural_update import NaturalOptions
from quickstudy.algorithms.actor_critic.trpo import TRPO
from quickstudy.core.episodes import episode_metrics
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Rollout, Spec, Task


@dataclass(frozen=True, kw_only=True)
class EpisodicOptions(NaturalOptions):
    batch_episodes: int = option(60, "episodes in an iteration", at_least=1, at_most=100_000)


def plan(options: EpisodicOptions, spec: Spec, inner: Spec) -> Plan:
    rows = options.batch_episodes * spec.horizon
    needed = max(memory_bytes(options, each, rows) for each in (spec, inner))
    return Plan(options.batch_episodes, 1, 0, needed)


def trpo(options: EpisodicOptions, inner: Spec) -> TRPO:
    shared = {
        field.name: getattr(options, field.name) for field in dataclasses.fields(NaturalOptions)
    }
    return TRPO(**shared, num_envs=options.batch_episodes, rollout_steps=inner.horizon)


def iterate(
    options: EpisodicOptions,
    state: stream.State,
    collect: Collect,
    key: Key,
    inner: Spec,
    wrapped: Callable[[Actor], Actor],
    rewritten: Callable[[Rollout], Rollout],
) -> tuple[stream.State, Metrics]:
    """`wrapped` lets TRPO's actor act in the environment, and `rewritten` shows TRPO the result."""
    scores: Metrics = {}

    def rows(actor: Actor, tasks: Sequence[Task], key: Key, **sizes: int) -> Rollout:
        rollout = collect.episodes(wrapped(actor), tasks, key, slots=1)
        scores.update(episode_metrics(rollout, collect.spec.action))
        return rewritten(rollout)._replace(memory=None)

    view = _View(inner, collect.draw, rows)
    state, metrics = trpo(options, inner).iterate(state, view, key)  # type: ignore[arg-type]
    own = {name: x for name, x in metrics.items() if name not in ("success", "episode_length")}
    return state, own | scores


class _View(NamedTuple):
    spec: Spec
    draw: Callable[..., list[Task]]
    rows: Callable[..., Rollout]
