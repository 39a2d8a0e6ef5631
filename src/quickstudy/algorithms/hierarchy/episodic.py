"""What skills and their manager share: TRPO on whole episodes, of a problem that they rewrite."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import PRNGKeyArray

from quickstudy.algorithms.actor_critic import on_policy
from quickstudy.algorithms.actor_critic.learner import memory_bytes
from quickstudy.algorithms.actor_critic.trpo import TRPO
from quickstudy.core.episodes import episode_metrics
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Metrics, Plan, Rollout, Spec, Task


def plan(trpo: TRPO, spec: Spec, inner: Spec) -> Plan:
    rows = trpo.num_envs * spec.horizon
    needed = max(memory_bytes(trpo, each, rows) for each in (spec, inner))
    return Plan(trpo.num_envs, 1, 0, needed)


def iterate(
    trpo: TRPO,
    state: on_policy.State,
    collect: Collect,
    key: PRNGKeyArray,
    inner: Spec,
    wrapped: Callable[[Actor], Actor],
    rewritten: Callable[[Rollout], Rollout],
) -> tuple[on_policy.State, Metrics]:
    """`wrapped` lets TRPO's actor act in the environment, and `rewritten` shows TRPO the result."""
    scores: Metrics = {}

    def rows(actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, **sizes: int) -> Rollout:
        rollout = collect.episodes(wrapped(actor), tasks, key, slots=1)
        scores.update(episode_metrics(rollout, collect.spec.action))
        return rewritten(rollout)._replace(memory=None)

    view = _View(inner, collect.draw, rows)
    state, metrics = trpo.iterate(state, view, key)  # type: ignore[arg-type]
    own = {name: x for name, x in metrics.items() if name not in ("success", "episode_length")}
    return state, own | scores


class _View(NamedTuple):
    spec: Spec
    draw: Callable[..., list[Task]]
    rows: Callable[..., Rollout]
