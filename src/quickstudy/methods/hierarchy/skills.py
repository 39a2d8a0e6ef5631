"""Skills from a stochastic neural network (Florensa et al. 2017, arXiv 1704.03012).

One policy, conditioned on a skill z, is paid for moving in any direction, plus α log p̂(z | cell):
a bonus for being where the other skills do not go. The environment's own reward is not used.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.masks import flag_span, masked
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import Group, Space, vector_space, without_mask
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Plan, Rollout, Spec
from quickstudy.methods import on_policy
from quickstudy.methods.hierarchy import actors
from quickstudy.methods.hierarchy.actors import Body, Repertoire, SkillActor
from quickstudy.methods.trpo import TRPO, TRPOOptions, trpo_of

# Which columns of an observation, or fields of `info`, a user means.


def find_columns(option: str, names: Sequence[str], space: Space) -> tuple[list[int], list[str]]:
    """A name is a column's number, a range such as 2:5, a Dict's key, or else a field of `info`."""
    keys, start, space = {}, 0, without_mask(space)
    if isinstance(space, Group):
        for key, member in zip(space.keys or (), space.members, strict=False):
            keys[str(key)], start = range(start, start + member.size), start + member.size
    columns: list[int] = []
    fields = []
    for name in names:
        if match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", name):
            span = range(int(match[1]), int(match[2] or int(match[1]) + 1))
            if not span or span.stop > space.size:
                raise InputError(
                    f"{option} {name} is not a column of the observation, 0 to {space.size - 1}."
                )
            columns += span
        elif name in keys:
            columns += keys[name]
        else:
            fields.append(name)
    return columns, fields


# Skills from a stochastic neural network (Florensa et al.

_CELLS_PER_DISTANCE = 3


class State(NamedTuple):
    trpo: on_policy.State
    body: Body


@dataclass(frozen=True, kw_only=True)
class Skills(TRPOOptions):
    """Learns several ways to move, with no reward, for a `manager` to pick among."""

    capabilities = Capabilities(images=False, masks=True, learns_skills=True)

    batch_episodes: int = option(60, "episodes in an iteration", at_least=1, at_most=100_000)
    position: tuple[str, ...] = option(
        (), "columns of the observation (0 1), keys of a Dict, or fields of info (x_position)"
    )
    body: tuple[str, ...] = option(
        (), "columns (2:6) or keys that the skills see (default: all but the position)"
    )
    num_skills: int = option(6, "how many", at_least=2, at_most=256)
    switch_every: int = option(
        0, "steps after which training draws a new skill; 0 never", at_least=0
    )
    bonus_weight: float = option(3.0, "α, where the batch's mean speed earns 1", at_least=0)
    cell_size: float | None = option(
        None, "of the bonus's grid (default: a third of the typical distance travelled)", above=0
    )
    speed_window: int = option(
        25, "speed is measured away from where it was so many steps ago", at_least=1
    )
    max_kl: float = with_default(TRPOOptions, "max_kl", 0.03)

    def plan(self, spec: Spec) -> Plan:
        if not self.position:
            raise InputError(
                "skills needs to know where the body is. Name columns of the observation or fields "
                "of info, as in --position 0 1 or --position x_position y_position."
            )
        fields = find_columns("--position", self.position, spec.observation)[1]
        sizes = actors.plan(self._trpo(self._inner(spec)), spec, self._inner(spec))
        return sizes._replace(iterations=100, info=tuple(fields), rewarded=False)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        inner = self._inner(spec)
        body = Body(self._body(spec.observation), flag_span(spec.observation, spec.action))
        return State(self._trpo(inner).init(inner, key), body)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        spec, inner, report = collect.spec, self._inner(collect.spec), {}

        def rewritten(rollout: Rollout) -> Rollout:
            reward, found = self._rewards(rollout, spec.observation)
            report.update(found)
            obs, final_obs = (
                state.body.inputs(x, rollout.extras["skill"], self.num_skills, np)
                for x in (rollout.obs, rollout.final_obs)
            )
            # A skill is judged as if it went on, and not by the one that happens to follow it.
            steps = np.arange(1, spec.horizon + 1)
            switches = (steps % (self.switch_every or spec.horizon) == 0) & rollout.valid
            truncated = rollout.truncated | switches
            return rollout._replace(
                obs=obs, final_obs=final_obs, reward=reward, truncated=truncated
            )

        wrapped = partial(self._actor, state.body, self.switch_every)
        learned, metrics = actors.iterate(
            self._trpo(inner), state.trpo, collect, key, inner, wrapped, rewritten
        )
        return State(learned, state.body), metrics | report

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> SkillActor:
        return self._actor(state.body, 0, on_policy.actor(state.trpo, deterministic))

    def _travelled(self, rollout: Rollout, space: Space) -> np.ndarray:
        """[..., T, coordinates]: the position after each step, from that after the first."""
        columns, fields = find_columns("--position", self.position, space)
        parts = [rollout.info[name].reshape(*rollout.valid.shape, -1) for name in fields]
        places = np.concatenate([rollout.final_obs[..., columns], *parts], axis=-1)
        return places - places[..., :1, :]

    def _rewards(self, rollout: Rollout, space: Space) -> tuple[np.ndarray, Metrics]:
        """Scaled by the batch, so that the defaults suit a body of any size and pace."""
        places, valid = self._travelled(rollout, space), rollout.valid
        distance = float(np.sqrt((places[valid] ** 2).sum(axis=-1).mean()))
        size = self.cell_size or distance / _CELLS_PER_DISTANCE or 1.0
        bonus = information_bonus(np.round(places[valid] / size), rollout.extras["skill"][valid])
        reward = np.zeros(valid.shape, np.float32)
        reward[valid] = progress(places, valid, self.speed_window) + self.bonus_weight * bonus
        return reward, {"distance": distance, "bonus": float(bonus.mean())}

    def _body(self, space: Space) -> tuple[int, ...]:
        columns, unknown = find_columns("--body", self.body, space)
        if unknown:
            raise InputError(f"--body {unknown[0]} is neither a column nor a key of {space}.")
        position = find_columns("--position", self.position, space)[0]
        return tuple(columns or (x for x in range(without_mask(space).size) if x not in position))

    def _trpo(self, inner: Spec) -> TRPO:
        return trpo_of(self, self.batch_episodes, inner.horizon)

    def _inner(self, spec: Spec) -> Spec:
        return skill_spec(spec, len(self._body(spec.observation)), self.num_skills)

    def _actor(self, body: Body, period: int, actor: Actor) -> SkillActor:
        return SkillActor(Repertoire(actor, body, self.num_skills), period, np.array(-1, "i4"))


def skill_spec(spec: Spec, body: int, count: int) -> Spec:
    inputs = vector_space(body + count + body * count)
    has_masks = flag_span(spec.observation, spec.action) is not None
    return Spec(masked(inputs, spec.action) if has_masks else inputs, spec.action, spec.horizon)


def progress(places: np.ndarray, valid: np.ndarray, window: int) -> np.ndarray:
    """How far each valid step leads away from the place of `window` steps ago, over the mean pace.

    With a window of 1 that is the paper's speed. With a longer one, swinging back costs what
    swinging out earned, so a body cannot be paid for wagging on the spot.
    """
    steps = np.arange(valid.shape[-1])
    earlier = np.maximum(steps - window, 0)
    now, before = (
        np.linalg.norm(places[..., each, :] - places[..., earlier, :], axis=-1)[valid]
        for each in (steps, np.maximum(steps - 1, 0))
    )
    pace = now.sum() / max(((steps - earlier) * valid).sum(), 1)
    return (now - before) / (pace or 1)


def information_bonus(
    cells: Float[np.ndarray, "steps coordinates"], skills: Int[np.ndarray, " steps"]
) -> Float[np.ndarray, " steps"]:
    """log p̂(z | cell) of each step, counted over all of them. A step counts itself."""
    cell = np.zeros(len(cells), np.int64)
    for coordinate in cells.T:
        cell = np.unique(
            cell * len(cell) + np.unique(coordinate, return_inverse=True)[1], return_inverse=True
        )[1]
    pair = cell * (skills.max() + 1) + skills
    return np.log(np.bincount(pair)[pair] / np.bincount(cell)[cell])
