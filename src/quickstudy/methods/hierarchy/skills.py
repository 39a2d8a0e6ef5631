"""Skills from a stochastic neural network (Florensa et al. 2017, arXiv 1704.03012).

One policy, conditioned on a skill z, is paid for moving in any direction, plus α log p̂(z | cell):
a bonus for being where the other skills do not go. The environment's own reward is not used.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.episodes import episode_metrics
from quickstudy.core.errors import InputError
from quickstudy.core.masks import Span, flag_span, masked
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import Group, Space, vector_space, without_mask
from quickstudy.core.types import AnyArray, Metrics, Percept, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.normalizer import Normalizer, constant_among
from quickstudy.methods import on_policy, trpo
from quickstudy.methods.actor_critic import memory_bytes
from quickstudy.methods.options import NonAdapting
from quickstudy.methods.streams import tasks_of_turn
from quickstudy.methods.trpo import TRPOOptions

_CELLS_PER_DISTANCE = 3


def skill_inputs(
    body: Float[AnyArray, "*rows body"], skill: Int[AnyArray, "*rows"], count: int, xp: Any = jnp
) -> Float[AnyArray, "*rows inputs"]:
    """Bilinear integration, [o, z, o ⊗ z]: each skill gets first-layer weights of its own."""
    one_hot = (skill[..., None] == xp.arange(count).reshape(*[1] * skill.ndim, -1)).astype("f4")
    product = body[..., None, :] * one_hot[..., None]
    return xp.concatenate(
        [body, one_hot, product.reshape(*skill.shape, count * body.shape[-1])], -1
    )


class Body(eqx.Module):
    """The columns of a flat observation that the skills see."""

    columns: tuple[int, ...] = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)

    def inputs(
        self,
        obs: Shaped[AnyArray, "*rows obs"],
        skill: Int[AnyArray, "*rows"],
        count: int,
        xp: Any = jnp,
        normalizer: Normalizer | None = None,
    ) -> Float[AnyArray, "*rows inputs"]:
        """With the policy's `normalizer`, a constant column is held at its value. Its products
        vary with the skill, so they would otherwise still reach the policy."""
        body, own = obs[..., np.array(self.columns, int)], slice(len(self.columns))
        if normalizer is not None:
            body = xp.where(normalizer.constant(xp)[own], normalizer.mean[own], body)
        inputs = skill_inputs(body, skill, count, xp)
        if self.mask_span is None:
            return inputs
        return xp.concatenate([inputs, obs[..., slice(*self.mask_span)]], -1)


class Repertoire(eqx.Module):
    """One policy for all the skills. It sees only some columns of the observation."""

    actor: Any  # a NetworkActor
    body: Body
    count: int = eqx.field(static=True)

    def perform(
        self, skill: Int[AnyArray, "*rows"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Extras]:
        inputs = self.body.inputs(percept.obs, skill, self.count, jnp, self.actor.normalizer)
        action, _, extras = self.actor.act(None, percept._replace(obs=inputs), key)
        return action, extras


class SkillActor(eqx.Module):
    """Draws a skill as an episode begins, and again every `period` steps if that is not 0."""

    repertoire: Repertoire
    period: int = eqx.field(static=True)
    fixed: Int[AnyArray, ""]  # the one skill to use, if it is not negative

    def using(self, skill: int) -> "SkillActor":
        return SkillActor(self.repertoire, self.period, np.array(skill, np.int32))

    def constant_among(self, columns: Sequence[int]) -> set[int]:
        return constant_among(self.repertoire.body.columns, self)

    def initial_memory(self) -> Int[Array, " 2"]:
        return jnp.zeros(2, jnp.int32)  # the skill, and the steps that it has run

    def act(
        self, memory: Int[Array, " 2"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Int[Array, " 2"], Extras]:
        skill_key, action_key = jax.random.split(key)
        drawn = jax.random.randint(skill_key, (), 0, self.repertoire.count, jnp.int32)
        drawn = jnp.where(self.fixed < 0, drawn, self.fixed)
        skill, steps = held_skill(memory, drawn, percept, self.period)
        action, extras = self.repertoire.perform(skill, percept, action_key)
        return action, jnp.stack([skill, steps + int(self.period > 0)]), {**extras, "skill": skill}


def held_skill(
    memory: Int[Array, " 2"], new: Int[Array, ""], percept: Percept, period: int
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The skill that acts now, and the steps for which it has acted."""
    changes = percept.first | ((memory[1] == period) & (period > 0))
    return jnp.where(changes, new, memory[0]), jnp.where(changes, 0, memory[1])


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions(NonAdapting, TRPOOptions):
    """Skills and their manager both run TRPO on whole episodes, of a problem that they rewrite."""

    batch_episodes: int = option(60, "episodes in an iteration", at_least=1, at_most=100_000)
    max_kl: float = with_default(TRPOOptions, "max_kl", 0.03)


def plan(options: EpisodeOptions, spec: Spec, inner: Spec) -> Plan:
    """`inner` is the rewritten problem."""
    rows = options.batch_episodes * spec.horizon
    needed = max(memory_bytes(options, each, rows) for each in (spec, inner))
    return Plan(options.batch_episodes, 1, 0, needed)


def play(
    options: EpisodeOptions,
    state: on_policy.State,
    actor: Actor,
    collect: Collect,
    key: PRNGKeyArray,
) -> Rollout:
    tasks = tasks_of_turn(
        collect, options.batch_episodes, state.task_seed, int(state.iteration), key
    )
    return collect.episodes(actor, tasks, trpo.sampling_key(key), slots=1)._replace(memory=None)


def update(
    options: EpisodeOptions,
    state: on_policy.State,
    rewritten: Rollout,
    inner: Spec,
    key: PRNGKeyArray,
) -> tuple[on_policy.State, Metrics]:
    state, metrics = trpo.update(options, state, as_rows(rewritten), inner, key)
    return state, {k: x for k, x in metrics.items() if k not in ("success", "episode_length")}


class State(NamedTuple):
    trpo: on_policy.State
    body: Body


@dataclass(frozen=True, kw_only=True)
class Skills(EpisodeOptions):
    """Learns several ways to move, with no reward, for a `manager` to pick among."""

    capabilities = Capabilities(images=False, masks=True, learns_skills=True)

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

    def plan(self, spec: Spec) -> Plan:
        if not self.position:
            raise InputError(
                "skills needs to know where the body is. Name columns of the observation or fields "
                "of info, as in --position 0 1 or --position x_position y_position."
            )
        fields = find_columns("--position", self.position, spec.observation)[1]
        sizes = plan(self, spec, self._inner(spec))
        return sizes._replace(iterations=100, info=tuple(fields), rewarded=False)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        body = Body(self._body(spec.observation), flag_span(spec.observation, spec.action))
        return State(
            on_policy.initial_state(self, self._inner(spec), key, self.batch_episodes), body
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        spec, actor = collect.spec, self._actor(state, self.switch_every)
        rollout = play(self, state.trpo, actor, collect, key)
        reward, report = self._rewards(rollout, spec.observation)
        obs, final_obs = (
            state.body.inputs(x, rollout.extras["skill"], self.num_skills, np)
            for x in (rollout.obs, rollout.final_obs)
        )
        # A switch truncates, so a skill is valued as if it went on, whichever skill follows it.
        steps = np.arange(1, spec.horizon + 1)
        switches = (steps % (self.switch_every or spec.horizon) == 0) & rollout.valid
        rewritten = rollout._replace(
            obs=obs, final_obs=final_obs, reward=reward, truncated=rollout.truncated | switches
        )
        learned, metrics = update(self, state.trpo, rewritten, self._inner(spec), key)
        return State(learned, state.body), metrics | episode_metrics(rollout, spec.action) | report

    def actor(self, state: State, deterministic: bool = False) -> SkillActor:
        return self._actor(state, 0, deterministic)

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

    def _inner(self, spec: Spec) -> Spec:
        return skill_spec(spec, len(self._body(spec.observation)), self.num_skills)

    def _actor(self, state: State, period: int, deterministic: bool = False) -> SkillActor:
        actor = on_policy.actor(state.trpo, deterministic)
        return SkillActor(
            Repertoire(actor, state.body, self.num_skills), period, np.array(-1, "i4")
        )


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


def skill_spec(spec: Spec, body: int, count: int) -> Spec:
    inputs = vector_space(body + count + body * count)
    has_masks = flag_span(spec.observation, spec.action) is not None
    return Spec(masked(inputs, spec.action) if has_masks else inputs, spec.action, spec.horizon)


def progress(places: np.ndarray, valid: np.ndarray, window: int) -> np.ndarray:
    """How far each valid step leads away from the place of `window` steps ago, over the mean pace.

    With a window of 1 that is the paper's speed. With a longer one, swinging back costs what
    swinging out earned, so oscillating on the spot earns nothing.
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
