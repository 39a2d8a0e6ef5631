"""The networks' standardized inputs, the two kinds of policy, and the critics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.tuning import TUNING
from quickstudy.core.errors import InputError
from quickstudy.core.masks import Span, flag_span
from quickstudy.core.spaces import ActionSpace, Box, Group, without_mask
from quickstudy.core.specifications import Specifications
from quickstudy.core.types import AnyArray, Rollout, Spec
from quickstudy.learning.distributions import Categorical, SquashedGaussian, mask_grid
from quickstudy.learning.features import ObservationLayout, action_feature_size
from quickstudy.learning.layers import MLP
from quickstudy.learning.normalizer import Normalizer, Whitener
from quickstudy.learning.updates import TrainState

_ACTION_RATES = np.array(TUNING.action_filter_rates, np.float32)[:, None]
_CHANGE_RATES = np.array(TUNING.change_filter_rates, np.float32)[:, None]
_LARGEST_ACTION = 10  # in units of `ActionScale`
_LOWEST_OUTPUT = -30  # of a critic; sinh would soon overflow


class Recent(NamedTuple):
    """Moving averages within an episode. They are in raw units, so a replay can keep them."""

    actions: Float[AnyArray, "_ action"]  # the averages, and then any earlier actions
    changes: Float[AnyArray, "_ obs"]  # of the observation
    reward: Float[AnyArray, " 2"]  # the last one, and 1 if there has been one

    def after(
        self,
        action: Float[Array, " action"],
        change: Float[Array, " obs"],
        reward: Float[Array, ""],
    ) -> "Recent":
        averages, earlier = jnp.split(self.actions, [len(_ACTION_RATES)])
        actions = averages + _ACTION_RATES * (action[None] - averages)
        if len(earlier):
            actions = jnp.concatenate([actions, averages[:1], earlier[:-1]])
        return Recent(
            actions,
            self.changes + _CHANGE_RATES[: len(self.changes)] * (change[None] - self.changes),
            jnp.stack([reward, np.float32(1)]),
        )


class Features(eqx.Module):
    """Turns one raw step into network inputs, standardized so that the plant's units do not matter.

    There is no clock among them, so a controller can run for ever.
    """

    observations: Normalizer
    whitener: Whitener | None
    changes: Normalizer
    rewards: Normalizer
    reward_changes: Normalizer
    layout: ObservationLayout = eqx.field(static=True)
    action_space: ActionSpace = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)
    remembers: bool = eqx.field(static=True)  # false for the blind control
    long_history: bool = eqx.field(static=True)  # true if there is a model
    hides_reward: bool = eqx.field(static=True)
    dead_zone_steps: int = eqx.field(static=True)  # between two checks of the dead zone
    crosses_episodes: bool = eqx.field(static=True)  # a training trial spans several episodes
    ignored: tuple[int, ...] = eqx.field(static=True)  # places in the observation
    specifications: Specifications = eqx.field(static=True)
    integral_gain: float = eqx.field(static=True)

    @classmethod
    def empty(
        cls,
        spec: Spec,
        *,
        remembers: bool,
        told_task: bool,
        long_history: bool = False,
        ignored: tuple[int, ...] = (),
        specifications: Specifications = Specifications(),  # noqa: B008
    ) -> "Features":
        layout, space = ObservationLayout.of(spec.observation), without_mask(spec.observation)
        plant_size = layout.vector_size
        if told_task and isinstance(space, Group):  # the task follows the plant's own observation
            plant_size = space.members[0].size
        if max(ignored, default=-1) >= plant_size:
            raise InputError(f"--ignored-observations counts from 0 to {plant_size - 1} here.")
        return cls(
            observations=Normalizer.empty(layout.vector_size),
            whitener=Whitener.empty(plant_size) if plant_size <= TUNING.max_whitened_size else None,
            changes=Normalizer.empty(plant_size),
            rewards=Normalizer.empty(1),
            reward_changes=Normalizer.empty(1),
            layout=layout,
            action_space=spec.action,
            mask_span=flag_span(spec.observation, spec.action),
            remembers=remembers,
            long_history=long_history,
            hides_reward=spec.hides_reward,
            dead_zone_steps=max(2 * spec.horizon, TUNING.min_dead_zone_steps),
            crosses_episodes=spec.horizon <= TUNING.max_repeated_horizon,
            ignored=ignored,
            specifications=specifications,
            integral_gain=min(TUNING.integral_gains[0] / spec.horizon, TUNING.integral_gains[1]),
        )

    def updated(self, rollout: Rollout) -> "Features":
        obs, final_obs = (self.layout.vector(x, np) for x in (rollout.obs, rollout.final_obs))
        follows = (rollout.valid & ~rollout.first)[..., 1:]
        observations, whitener = self.observations.updated(obs, rollout.valid), self.whitener
        if whitener is not None:  # in NumPy, since JAX would compile for each number of rows
            rows = (obs[rollout.valid] - observations.mean) / np.asarray(observations.std())
            rows = (rows * ~observations.constant(np))[:, : self._plant_size]
            whitener = whitener.updated(rows.astype(float) * self.shown)
        return replace(
            self,
            observations=observations,
            whitener=whitener,
            changes=self.changes.updated((final_obs - obs)[..., : self._plant_size], rollout.valid),
            rewards=self.rewards.updated(rollout.reward, rollout.valid),
            reward_changes=self.reward_changes.updated(np.diff(rollout.reward), follows),
        )

    @property
    def situation_size(self) -> int:
        return self._plant_size + self.remembers * sum(each.size for each in self.no_history())

    @property
    def keeps_history(self) -> bool:
        """Whether the replay does. A blind control's model needs one, unlike its policy."""
        return self.remembers or self.long_history

    @property
    def history_size(self) -> int:
        recent = self.no_history()
        return self._plant_size + recent.actions.size + recent.changes.size

    @property
    def told_size(self) -> int:
        return self.layout.vector_size - self._plant_size

    @property
    def outcome_size(self) -> int:
        return self._plant_size + 2

    @property
    def shown(self) -> Bool[np.ndarray, " obs"]:
        return ~np.isin(np.arange(self._plant_size), self.ignored)

    @property
    def _plant_size(self) -> int:
        return len(self.changes.mean)

    def no_history(self) -> Recent:
        actions = len(_ACTION_RATES) + self.long_history * TUNING.delayed_actions
        changes = len(_CHANGE_RATES) - (not self.long_history)
        shapes = (actions, action_feature_size(self.action_space)), (changes, self._plant_size), 2
        return Recent(*(np.zeros(shape, np.float32) for shape in shapes))

    def situation(self, obs: Float[Array, " obs"], recent: Recent) -> Float[Array, " situation"]:
        """What the policy sees: the history and the last reward, or if blind the present alone."""
        if not self.remembers:
            return self._present(obs)
        reward, has_last = jnp.split(recent.reward, 2)
        rewards = jnp.zeros(1) if self.hides_reward else has_last * self.rewards(reward)
        return jnp.concatenate([self.history(obs, recent), rewards, has_last])

    def history(self, obs: Float[Array, " obs"], recent: Recent) -> Float[Array, " history"]:
        """The present observation, and the recent actions and changes."""
        # Not `self.changes(...)`: the average of a constant change, as a clock's, still varies.
        changes = self.changes.standardized(recent.changes).ravel()
        return jnp.concatenate([self._present(obs), recent.actions.ravel(), changes])

    def advanced(
        self,
        history: Float[Array, " history"],
        action: Float[Array, " action"],
        change: Float[Array, " obs"],
    ) -> Float[Array, " history"]:
        """The history after an action and a standardized change. It is affine in all three."""
        size, empty = self._plant_size, self.no_history()
        present, actions, changes = jnp.split(history, [size, size + empty.actions.size])
        recent = Recent(actions.reshape(empty.actions.shape), changes.reshape(-1, size), empty[2])
        after = recent.after(action, change, jnp.zeros(()))
        raw = self.changes.mean + change * self.changes.std()
        step = self.is_read() * raw / self.observations.std()[:size]
        return jnp.concatenate(
            [present + self._whitened(step), after.actions.ravel(), after.changes.ravel()]
        )

    def _present(self, obs: Float[Array, " obs"]) -> Float[Array, " obs"]:
        present = self.observations(self.layout.vector(obs))[: self._plant_size]
        return self._whitened(jnp.where(self.shown, present, 0) if self.ignored else present)

    def _whitened(self, x: Float[Array, " obs"]) -> Any:
        return x if self.whitener is None else self.whitener(x)

    def is_read(self) -> Any:
        return self.shown & ~self.observations.constant()[: self._plant_size]

    def told(self, obs: Float[Array, " obs"]) -> Float[Array, " told"]:
        """The true task, which follows an oracle's observation. For others it is empty."""
        return self.observations(self.layout.vector(obs))[self._plant_size :]

    def mask(self, obs: Float[Array, " obs"]) -> Float[Array, " flags"] | None:
        return self.mask_span and obs[slice(*self.mask_span)]

    def change(self, before: Float[Array, " obs"], after: Float[Array, " obs"]) -> Any:
        """Of the observation. If training saw only one change, as a set-point's 0, it is that."""
        change = after[: self._plant_size] - before[: self._plant_size]
        change = jnp.where(self.changes.constant(), self.changes.mean, change)
        change = jnp.where(self.is_read(), change, 0)
        most = jnp.abs(self.changes.mean) + TUNING.change_clip * self.changes.std()
        return jnp.where(self.changes.rows > 0, jnp.clip(change, -most, most), change)

    def is_outlier(
        self, before: Float[Array, " obs"], after: Float[Array, " obs"], reward: Float[Array, ""]
    ) -> Bool[Array, ""]:
        """Whether a reading of this step lies far from all that training has seen."""

        def is_far(scale: Normalizer, x: Float[Array, " size"]) -> Bool[Array, " size"]:
            has_scale = (jnp.sqrt(scale.variance) >= scale.std()) & (scale.rows > 0)
            return (jnp.abs(x - scale.mean) > TUNING.outlier_distance * scale.std()) & has_scale

        shown = np.append(self.shown, np.ones(self.told_size, bool))
        flags = [is_far(self.observations, self.layout.vector(x)) & shown for x in (before, after)]
        flags += [] if self.hides_reward else [is_far(self.rewards, reward[None])]
        return jnp.concatenate(flags).any()

    def outcome(
        self, before: Recent, after: Recent, ended: Bool[Array, ""]
    ) -> Float[Array, " outcome"]:
        """What a step led to: the observation's change, the reward, and the reward's change.

        An actor never sees an episode's last observation, so that change is zero.
        """
        reward, rewards = after.reward[:1], jnp.zeros(2)
        if not self.hides_reward:
            rise = before.reward[1:] * self.reward_changes(reward - before.reward[:1])
            rewards = jnp.concatenate([self.rewards(reward), rise])
        change = self.changes.standardized(after.changes[0])
        return jnp.concatenate([jnp.where(ended, 0, change), rewards])


class Demand(NamedTuple):
    """The action that a deterministic policy asks for, which may lie beyond its limits."""

    unclipped: Float[Array, "*rows action"]

    def mode(self) -> Float[Array, "*rows action"]:
        return jnp.clip(self.unclipped, -1, 1)


class ActionScale(eqx.Module):
    """Where in their range the useful actions lie. It is set once, and gets no gradient."""

    centre: Float[AnyArray, " action"]
    size: Float[AnyArray, " action"]
    start: int = eqx.field(static=True)  # of the actions in a history
    stop: int = eqx.field(static=True)

    @classmethod
    def whole(cls, features: Features) -> "ActionScale":
        size, start = features.action_space.size, len(features.shown)
        stop = start + features.no_history().actions.size
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), start, stop)

    def scaled(self, actions: Float[Array, " _"]) -> Float[Array, " _"]:
        """Of one action, or of several end to end."""
        count = len(actions) // len(self.size)
        centre, size = (jnp.tile(jax.lax.stop_gradient(x), count) for x in (self.centre, self.size))
        return jnp.clip((actions - centre) / size, -_LARGEST_ACTION, _LARGEST_ACTION)

    def within(self, history: Float[Array, " history"]) -> Float[Array, " history"]:
        present, actions, changes = jnp.split(history, [self.start, self.stop])
        return jnp.concatenate([present, self.scaled(actions), changes])

    def unscaled(self, output: Float[Array, " action"]) -> Float[Array, " action"]:
        return jax.lax.stop_gradient(self.centre) + jax.lax.stop_gradient(self.size) * output

    def reach(self) -> "Reach":
        ends = (self.centre + side * TUNING.critic_reach * self.size for side in (-1, 1))
        low, high = (np.clip(x, -1, 1, dtype=np.float32) for x in ends)
        return Reach((low + high) / 2, (high - low) / 2)


class Reach(NamedTuple):
    """The part of the action's range that the critics' policy spans, as its own -1 to 1.

    Its first actions are random. Over a range that is mostly useless, they would swamp the scales.
    """

    middle: Float[AnyArray, " action"]
    half: Float[AnyArray, " action"]

    def outward(self, own: Float[AnyArray, " action"]) -> Any:
        return self.middle + self.half * own

    def inward(self, action: Float[AnyArray, "*rows action"]) -> Any:
        return (action - self.middle) / self.half


class DeterministicPolicy(eqx.Module):
    """The model's policy: a linear law, which is most of a good controller, plus a network.

    It does not read the last reward, which an imagined rollout lacks.
    """

    mlp: MLP
    linear: Float[AnyArray, "inputs action"]
    scale: ActionScale
    reads: int = eqx.field(static=True)  # so many leading numbers of the history

    def __init__(
        self, features: Features, beliefs: int, sizes: Sequence[int], *, key: PRNGKeyArray
    ) -> None:
        self.reads = min(features.history_size, features.situation_size)
        shape = self.reads + beliefs, features.action_space.size
        self.mlp = MLP([shape[0], *sizes, shape[1]], "relu", output_scale=0.05, key=key)
        self.linear, self.scale = np.zeros(shape, np.float32), ActionScale.whole(features)

    def __call__(
        self, history: Float[Array, " history"], belief: Float[Array, " belief"]
    ) -> Demand:
        inputs = self.inputs(history, belief)
        return Demand(self.scale.unscaled(self.mlp(inputs) + inputs @ self.linear))

    def inputs(self, history: Float[Array, " history"], belief: Float[Array, " belief"]) -> Array:
        if self.reads > self.scale.start:
            history = self.scale.within(history)
        return jnp.concatenate([history[: self.reads], belief])


class SoftPolicy(eqx.Module):
    """SAC's policy, for continuous or discrete actions."""

    mlp: MLP
    space: ActionSpace = eqx.field(static=True)

    def __init__(
        self, inputs: int, sizes: Sequence[int], space: ActionSpace, *, key: PRNGKeyArray
    ) -> None:
        outputs = (
            2 * space.size if isinstance(space, Box) else len(space.counts) * max(space.counts)
        )
        self.mlp = MLP([inputs, *sizes, outputs], "relu", output_scale=0.1, key=key)
        self.space = space

    def __call__(
        self, inputs: Float[Array, " inputs"], mask: Float[Array, " flags"] | None
    ) -> SquashedGaussian | Categorical:
        if isinstance(self.space, Box):
            return SquashedGaussian.of(self.mlp(inputs))
        found = Categorical.from_logits(self.mlp(inputs), self.space.counts)
        return found if mask is None else found.masked(mask_grid(mask, self.space.counts))

    def drawn(
        self,
        inputs: Float[Array, " inputs"],
        mask: Float[Array, " flags"] | None,
        noise: Float[Array, " action"],
        saturation_cost: Float[Array, ""] | float = 1.0,
    ) -> tuple[Float[Array, " action"], Float[Array, ""], Float[Array, " action"]]:
        """A drawn action's features and log-probability, and the features of the mode.

        A critic is linear in a discrete action's features, so there the exact means are given.
        """
        distribution = self(inputs, mask)
        if isinstance(distribution, SquashedGaussian):
            return *distribution.with_noise(noise, saturation_cost), distribution.mode()
        assert not isinstance(self.space, Box)
        parts = zip(jnp.exp(distribution.log_probs), self.space.counts, strict=True)
        mean = jnp.concatenate([shares[:count] - 1 / count for shares, count in parts])
        return mean, -distribution.entropy(), mean

    def target_entropy(self, mask: Float[Array, " flags"] | None) -> Any:
        if isinstance(self.space, Box):
            return -float(self.space.size)
        allowed: Any = np.array(self.space.counts)
        if mask is not None:
            allowed = jnp.maximum(mask_grid(mask, self.space.counts).sum(axis=1), 1)
        return TUNING.discrete_entropy_share * jnp.log(allowed).sum()


class Critic(eqx.Module):
    """Its hidden layers are RMS-normalized, so that many updates on few steps do not diverge."""

    mlp: MLP
    is_discrete: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, sizes: Sequence[int], space: ActionSpace, *, key: PRNGKeyArray
    ) -> None:
        self.is_discrete, actions = not isinstance(space, Box), action_feature_size(space)
        sizes = [inputs, *sizes, 1 + actions] if self.is_discrete else [inputs + actions, *sizes, 1]
        self.mlp = MLP(sizes, "relu", output_scale=0.1, key=key)

    def __call__(
        self, inputs: Float[Array, " inputs"], action: Float[Array, " action"]
    ) -> Float[Array, ""]:
        x = inputs if self.is_discrete else jnp.concatenate([inputs, action])
        for weight, bias in zip(self.mlp.weights[:-1], self.mlp.biases[:-1], strict=True):
            x = x @ weight + bias
            x = jax.nn.relu(x * jax.lax.rsqrt(jnp.mean(x**2) + 1e-5))
        outputs = x @ self.mlp.weights[-1] + self.mlp.biases[-1]
        return outputs[0] + outputs[1:] @ action if self.is_discrete else outputs[0]


def value_of(output: Float[Array, "*rows"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The value that a critic's output stands for, and its slope there.

    Far below zero the output is the value's logarithm, so that a runaway's cost fits its range.
    """
    below = jnp.where(output > 0, 0, jnp.maximum(output, _LOWEST_OUTPUT))
    return jnp.where(output > 0, output, jnp.sinh(below)), jnp.cosh(below)


class SAC(NamedTuple):
    policy: TrainState[SoftPolicy]
    average_policy: SoftPolicy  # the one that acts
    critics: TrainState[tuple[Critic, ...]]
    target_critics: tuple[Critic, ...]
    log_temperature: TrainState[Float[AnyArray, ""]]
