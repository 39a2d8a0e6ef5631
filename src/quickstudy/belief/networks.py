"""belief's policy and critics, and their inputs: the present, and the last few steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.masks import Span, flag_span
from quickstudy.core.spaces import ActionSpace, Box, Group, without_mask
from quickstudy.core.types import AnyArray, Rollout, Spec
from quickstudy.learning.distributions import Categorical, SquashedGaussian, mask_grid
from quickstudy.learning.features import ObservationLayout, action_feature_size
from quickstudy.learning.layers import MLP
from quickstudy.learning.normalizer import Normalizer, Whitener

# What `belief`'s networks are given: the present, and the last few steps. There is no clock.

# The share of each average that a step replaces. Behind dead time, the slow ones hold the actions
# that have yet to take effect. Behind a noisy sensor, they filter it.
_ACTION_RATES = np.array([[1], [0.4], [0.12]], np.float32)
_CHANGE_RATES = np.array([[1], [0.25]], np.float32)
_LARGEST_CHANGE = 10  # standard deviations, so that one absurd reading soon fades
LONGEST_REPEATED = 100  # steps of an episode; a trial of training has only one that is longer
_WILD = 100  # standard deviations
_MOST_WHITENED = 128  # observations; the work grows with the cube of that


class Recent(NamedTuple):
    """Moving averages within an episode. They are in raw units, so a replay can keep them."""

    actions: Float[AnyArray, "3 action"]
    changes: Float[AnyArray, "2 obs"]  # of the observation
    reward: Float[AnyArray, " 2"]  # the last one, and 1 if there has been one

    def after(
        self,
        action: Float[Array, " action"],
        change: Float[Array, " obs"],
        reward: Float[Array, ""],
    ) -> "Recent":
        return Recent(
            self.actions + _ACTION_RATES * (action[None] - self.actions),
            self.changes + _CHANGE_RATES * (change[None] - self.changes),
            jnp.stack([reward, np.float32(1)]),
        )


class Features(eqx.Module):
    """Standardizes everything, so that the plant's units do not matter. It maps one step."""

    observations: Normalizer
    whitener: Whitener | None
    changes: Normalizer
    rewards: Normalizer
    reward_changes: Normalizer
    layout: ObservationLayout = eqx.field(static=True)
    action_space: ActionSpace = eqx.field(static=True)
    mask_span: Span | None = eqx.field(static=True)
    remembers: bool = eqx.field(static=True)  # the blind control does not
    hides_reward: bool = eqx.field(static=True)
    review_steps: int = eqx.field(static=True)  # no trial of training is longer
    # Or else training never shows the estimator what an episode's last step means for the next.
    crosses_episodes: bool = eqx.field(static=True)
    ignored: tuple[int, ...] = eqx.field(static=True)  # places in the observation

    @classmethod
    def empty(
        cls, spec: Spec, *, remembers: bool, told_task: bool, ignored: tuple[int, ...] = ()
    ) -> "Features":
        layout, space = ObservationLayout.of(spec.observation), without_mask(spec.observation)
        own = layout.vector_size
        if told_task and isinstance(space, Group):  # the task follows the plant's own observation
            own = space.members[0].size
        if max(ignored, default=-1) >= own:
            raise InputError(f"--ignored-observations counts from 0 to {own - 1} here.")
        return cls(
            observations=Normalizer.empty(layout.vector_size),
            whitener=Whitener.empty(own) if own <= _MOST_WHITENED else None,
            changes=Normalizer.empty(own),
            rewards=Normalizer.empty(1),
            reward_changes=Normalizer.empty(1),
            layout=layout,
            action_space=spec.action,
            mask_span=flag_span(spec.observation, spec.action),
            remembers=remembers,
            hides_reward=spec.hides_reward,
            review_steps=max(2 * spec.horizon, 80),
            crosses_episodes=spec.horizon <= LONGEST_REPEATED,
            ignored=ignored,
        )

    def updated(self, rollout: Rollout) -> "Features":
        obs, final_obs = (self.layout.vector(x, np) for x in (rollout.obs, rollout.final_obs))
        follows = (rollout.valid & ~rollout.first)[..., 1:]
        observations, whitener = self.observations.updated(obs, rollout.valid), self.whitener
        if whitener is not None:  # in NumPy, since JAX would compile for each number of rows
            rows = (obs[rollout.valid] - observations.mean) / np.asarray(observations.std())
            rows = (rows * ~observations.constant(np))[:, : self._own]
            whitener = whitener.updated(rows.astype(float) * self.shown)
        return replace(
            self,
            observations=observations,
            whitener=whitener,
            changes=self.changes.updated((final_obs - obs)[..., : self._own], rollout.valid),
            rewards=self.rewards.updated(rollout.reward, rollout.valid),
            reward_changes=self.reward_changes.updated(np.diff(rollout.reward), follows),
        )

    @property
    def situation_size(self) -> int:
        return self._own + self.remembers * sum(each.size for each in self.no_history())

    @property
    def told_size(self) -> int:
        return self.layout.vector_size - self._own

    @property
    def outcome_size(self) -> int:
        return self._own + 2

    @property
    def shown(self) -> Bool[np.ndarray, " own"]:
        return ~np.isin(np.arange(self._own), self.ignored)

    @property
    def _own(self) -> int:
        return len(self.changes.mean)

    def no_history(self) -> Recent:
        actions = np.zeros((len(_ACTION_RATES), action_feature_size(self.action_space)), np.float32)
        changes = np.zeros((len(_CHANGE_RATES), self._own), np.float32)
        return Recent(actions, changes, np.zeros(2, np.float32))

    def situation(self, obs: Float[Array, " obs"], recent: Recent) -> Float[Array, " situation"]:
        present = self.observations(self.layout.vector(obs))[: self._own]
        present = jnp.where(self.shown, present, 0) if self.ignored else present
        present = present if self.whitener is None else self.whitener(present)
        if not self.remembers:
            return present
        reward, has_last = jnp.split(recent.reward, 2)
        paid = jnp.zeros(1) if self.hides_reward else has_last * self.rewards(reward)
        # Not `self.changes(...)`: the average of a constant change, as a clock's, still varies.
        changes = self.changes.standardized(recent.changes).ravel()
        return jnp.concatenate([present, recent.actions.ravel(), changes, paid, has_last])

    def told(self, obs: Float[Array, " obs"]) -> Float[Array, " told"]:
        """The task, if this is an oracle's."""
        return self.observations(self.layout.vector(obs))[self._own :]

    def mask(self, obs: Float[Array, " obs"]) -> Float[Array, " flags"] | None:
        return self.mask_span and obs[slice(*self.mask_span)]

    def change(self, before: Float[Array, " obs"], after: Float[Array, " obs"]) -> Any:
        """A change that never varied in training, such as a set-point's 0, is taken as it was."""
        change = after[: self._own] - before[: self._own]
        change = jnp.where(self.changes.constant(), self.changes.mean, change)
        change = jnp.where(self.shown & ~self.observations.constant()[: self._own], change, 0)
        most = jnp.abs(self.changes.mean) + _LARGEST_CHANGE * self.changes.std()
        return jnp.where(self.changes.rows > 0, jnp.clip(change, -most, most), change)

    def is_wild(
        self, before: Float[Array, " obs"], after: Float[Array, " obs"], reward: Float[Array, ""]
    ) -> Bool[Array, ""]:
        """Whether a reading of this step lies far from all that training has seen."""

        def is_far(scale: Normalizer, x: Float[Array, " size"]) -> Bool[Array, " size"]:
            has_scale = (jnp.sqrt(scale.variance) >= scale.std()) & (scale.rows > 0)
            return (jnp.abs(x - scale.mean) > _WILD * scale.std()) & has_scale

        shown = np.append(self.shown, np.ones(self.told_size, bool))
        flags = [is_far(self.observations, self.layout.vector(x)) & shown for x in (before, after)]
        flags += [] if self.hides_reward else [is_far(self.rewards, reward[None])]
        return jnp.concatenate(flags).any()

    def outcome(
        self, before: Recent, after: Recent, ended: Bool[Array, ""]
    ) -> Float[Array, " outcome"]:
        """The observation's change, the reward, and its change, which says which way is better.

        An actor never sees an episode's last observation, so that change is left out.
        """
        reward, paid = after.reward[:1], jnp.zeros(2)
        if not self.hides_reward:
            rise = before.reward[1:] * self.reward_changes(reward - before.reward[:1])
            paid = jnp.concatenate([self.rewards(reward), rise])
        change = self.changes.standardized(after.changes[0])
        return jnp.concatenate([jnp.where(ended, 0, change), paid])


# SAC's policy and critic, in one form for continuous and for discrete actions.

_DISCRETE_ENTROPY = 0.3  # as a share of the most that the allowed choices can have


class SoftPolicy(eqx.Module):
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
        edge_cost: Float[Array, ""] | float = 1.0,
    ) -> tuple[Float[Array, " action"], Float[Array, ""], Float[Array, " action"]]:
        """An action's features and log-probability, and the features of the usual action.

        A critic is linear in discrete actions' features, so those are exact means and no draw.
        """
        distribution = self(inputs, mask)
        if isinstance(distribution, SquashedGaussian):
            return *distribution.with_noise(noise, edge_cost), distribution.mode()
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
        return _DISCRETE_ENTROPY * jnp.log(allowed).sum()


class Critic(eqx.Module):
    """Its hidden layers are normalized, which keeps values sane over many updates on few steps."""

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
