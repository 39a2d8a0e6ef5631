"""`belief`'s actors: the one that is deployed, and the one that explores in training."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.estimator import Estimator, Posterior, Sums, Transition, Trust, accumulate
from quickstudy.belief.networks import DeterministicPolicy, Features, Recent, SoftPolicy
from quickstudy.belief.tuning import TUNING
from quickstudy.core.spaces import Box
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.arrays import tree_where
from quickstudy.learning.distributions import Categorical
from quickstudy.learning.features import action_features


class Anchor(NamedTuple):
    """The evidence that last passed the dead zone, and the estimate that it gave."""

    sums: Sums
    posterior: Posterior
    steps: Float[AnyArray, ""]  # since the dead zone was last applied


class BeliefState(NamedTuple):
    """All that the actor carries from one step to the next. It stays bounded for ever."""

    sums: Sums | None
    anchor: Anchor | None
    surprise: Float[AnyArray, " outcome"]  # a moving average of the prediction error
    recent: Recent
    obs: Float[AnyArray, " obs"]  # of the last step
    action: Float[AnyArray, " action"]  # that was then applied, as features
    is_pending: Bool[AnyArray, ""]  # that step's result has not been taken in

    @classmethod
    def empty(cls, features: Features, estimator: Estimator | None) -> "BeliefState":
        recent, sums = features.no_history(), estimator and estimator.memory.initial_state()
        surprise = np.zeros(features.outcome_size, np.float32)
        obs = np.zeros(features.layout.vector_size, np.float32)
        anchor = None
        if estimator is not None and sums is not None:
            sizes = (estimator.numbers, estimator.numbers, estimator.flags)
            nothing = Posterior(*(np.zeros(size, np.float32) for size in sizes))
            anchor = Anchor(sums, nothing, np.zeros((), np.float32))
        return cls(sums, anchor, surprise, recent, obs, recent.actions[0], np.zeros((), bool))


class BeliefActor(eqx.Module):
    """Takes the likeliest action. The oracle and the blind control have no estimator.

    A step is `perceived`, then `distribution`, then `acted`. The blind control's memory is None.
    """

    features: Features
    policy: DeterministicPolicy | SoftPolicy
    estimator: Estimator | None
    trust: Trust  # calibrates the posterior that users see; the policy gets the raw one
    usual_surprise: Float[AnyArray, ""]  # the threshold of `unfamiliar`
    start: BeliefState | PerTask[BeliefState]

    def initial_memory(self) -> BeliefState | None:
        assert isinstance(self.start, BeliefState), "the sampler hands each slot its own task's"
        return self.start if self.features.remembers else None

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> tuple[Action, Any, Extras]:
        memory = self.perceived(memory, percept)
        action = self.distribution(memory, percept, self.belief(memory, percept.obs)).mode()
        extras = {} if self.estimator is None else self.posterior(memory)._asdict()
        return action, self.acted(memory, percept.obs, action), extras

    def perceived(self, memory: Any, percept: Percept) -> Any:
        """Take in the result of the last action. An episode's end clears no evidence."""
        if memory is None:
            return None
        features, estimator = self.features, self.estimator
        step, recent = self.transition(memory, percept)
        is_outlier = features.is_outlier(memory.obs, percept.obs, percept.reward)
        after = memory._replace(
            recent=tree_where(percept.first | is_outlier, features.no_history(), recent)
        )
        if estimator is not None:
            kept, anchor = self._dead_zone(memory)
            sums = accumulate(kept, estimator.memory.encode(step.inputs), np.False_)
            is_ignored = is_outlier | (percept.first & (not features.crosses_episodes))
            after = after._replace(sums=tree_where(is_ignored, kept, sums), anchor=anchor)
        if estimator is not None and self.detects_unfamiliar:
            error = estimator.prediction_errors(estimator.posterior(memory.sums), step)
            rise = jnp.log1p((error.mean * jnp.exp(-error.log_std)) ** 2) - memory.surprise
            surprise = memory.surprise + TUNING.surprise_rate * estimator.observed(step) * rise
            after = after._replace(surprise=surprise)
        return tree_where(memory.is_pending, after, memory)._replace(is_pending=jnp.asarray(False))

    def _dead_zone(self, memory: BeliefState) -> tuple[Sums, Anchor]:
        """Adaptive control's dead zone: drop the latest evidence unless it moved the estimate.

        At rest, uninformative evidence would otherwise in time replace all that is known.
        """
        assert memory.anchor is not None
        (old_sums, old, steps), now = memory.anchor, self.posterior(memory)
        shifts = jnp.abs(jnp.exp(now.log_probs) - jnp.exp(old.log_probs))
        has_moved = (jnp.abs(now.mean - old.mean) >= TUNING.dead_zone_stds * old.std).any()
        has_moved |= (shifts > TUNING.dead_zone_probability).any() | self.is_unfamiliar(memory)
        is_due = steps >= self.features.dead_zone_steps
        sums, posterior = tree_where(is_due & has_moved, (memory.sums, now), (old_sums, old))
        anchor = Anchor(sums, posterior, jnp.where(is_due, 0, steps) + 1)
        return tree_where(is_due, sums, memory.sums), anchor

    def transition(self, memory: BeliefState, percept: Percept) -> tuple[Transition, Recent]:
        features = self.features
        reward = jnp.zeros(()) if features.hides_reward else percept.reward
        change = features.change(memory.obs, percept.obs)
        recent = memory.recent.after(memory.action, change, reward)
        situation = features.situation(memory.obs, memory.recent)
        outcome = features.outcome(memory.recent, recent, percept.first)
        return Transition(situation, memory.action, outcome, percept.first), recent

    def acted(self, memory: Any, obs: Float[Array, " obs"], action: Action) -> Any:
        """Remember the observation, and the action that is applied to the plant."""
        if memory is None:
            return None
        action = action_features(self.features.action_space, action)
        obs = self.features.layout.vector(obs)
        return memory._replace(obs=obs, action=action, is_pending=jnp.asarray(True))

    def applied(self, memory: Any, action: Action) -> Any:
        """The memory, had this action reached the plant in place of the last one."""
        features = action_features(self.features.action_space, action)
        return memory and memory._replace(action=features)

    def belief(self, memory: Any, obs: Float[Array, " obs"]) -> Float[Array, " belief"]:
        if self.estimator is None:
            return self.features.told(obs)
        return self.estimator.posterior(memory.sums).vector()

    def distribution(self, memory: Any, percept: Percept, belief: Float[Array, " belief"]) -> Any:
        situation = self.features.situation(percept.obs, memory and memory.recent)
        if isinstance(self.policy, DeterministicPolicy):
            return self.policy(situation, belief)
        found = self.policy(jnp.concatenate([situation, belief]), self.features.mask(percept.obs))
        if percept.action_mask is not None and isinstance(found, Categorical):
            return found.masked(percept.action_mask)
        return found

    def shared_features(self) -> Features:
        """The input scales, which a distilled student takes over."""
        return self.features

    # The protocol `learning.actors.Estimating`.

    @property
    def estimates(self) -> bool:
        return self.estimator is not None

    @property
    def task_space(self) -> TaskSpace | None:
        return None if self.estimator is None else self.estimator.space

    @property
    def detects_unfamiliar(self) -> bool:
        return self.estimator is not None and self.estimator.predictor is not None

    @eqx.filter_jit
    def posterior(self, memory: BeliefState) -> Posterior:
        """Calibrated, if the task is a vector."""
        assert self.estimator is not None
        posterior, space = self.estimator.posterior(memory.sums), self.estimator.space
        return posterior if space is None else posterior.tempered(self.trust, space)

    def is_unfamiliar(self, memory: BeliefState) -> Bool[AnyArray, ""]:
        return memory.surprise.max() > self.usual_surprise


class Exploration(NamedTuple):
    memory: BeliefState | None
    is_new: Bool[AnyArray, ""]  # true at a trial's first step
    trial_draw: Float[AnyArray, ""]  # uniform in [0, 1); it decides how this trial explores
    belief_noise: Float[AnyArray, " numbers"]
    random_action: Float[AnyArray, " action"]  # that is being held, if continuous


class Explorer(eqx.Module):
    """Plays the training trials, with noise on the belief and on the action.

    The action that it returns is the one that is applied. Its memory and the replay keep that one,
    so whatever overrides the policy must do so before `acted`.
    """

    actor: BeliefActor
    is_random: Bool[AnyArray, ""]  # true in the warm-up
    is_noise_free: Bool[AnyArray, ""] = np.False_  # true in a match; else only some trials are

    def initial_memory(self) -> Exploration:
        actor, numbers = self.actor, self.actor.estimator.numbers if self.actor.estimator else 0
        shapes = ((), numbers, actor.features.action_space.size)
        zeros = (np.zeros(shape, np.float32) for shape in shapes)
        return Exploration(actor.initial_memory(), np.ones((), bool), *zeros)

    def act(
        self, state: Exploration, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Exploration, Extras]:
        actor, (memory, is_new, trial_draw, noise, held) = self.actor, state
        draw_key, noise_key, action_key = jax.random.split(key, 3)
        draws = jax.random.uniform(draw_key, (3 + len(held),))
        trial_draw = jnp.where(is_new, draws[0], trial_draw)
        is_noise_free = self.is_noise_free | (trial_draw < TUNING.noise_free_share)
        is_greedy = self.is_noise_free | (trial_draw < TUNING.greedy_share)
        redraw = jnp.where(is_greedy, TUNING.greedy_belief_noise_redraw, TUNING.belief_noise_redraw)
        new_noise = TUNING.belief_noise * jax.random.normal(noise_key, noise.shape) * ~is_noise_free
        noise = jnp.where(is_new | (draws[1] < redraw), new_noise, noise)

        memory = actor.perceived(memory, percept)
        belief = actor.belief(memory, percept.obs)
        belief += jnp.pad(noise, (0, len(belief) - len(noise)))
        distribution = actor.distribution(memory, percept, belief)
        is_continuous = isinstance(actor.features.action_space, Box)
        if is_continuous:
            is_due = is_new | (draws[2] < TUNING.random_action_redraw)
            held = jnp.where(is_due, 2 * draws[3:] - 1, held)
        if isinstance(actor.policy, DeterministicPolicy):
            least, most = TUNING.action_noise_range
            size = most * (least / most) ** ((1 - trial_draw) / (1 - TUNING.noise_free_share))
            offset = ~is_noise_free * size * actor.policy.scale.size * held
            action = drawn = jnp.clip(distribution.mode() + offset, -1, 1)
        else:
            drawn = distribution.sample(action_key)  # an untrained discrete policy is uniform
            action = jnp.where(is_greedy, distribution.mode(), drawn)
        action = jnp.where(self.is_random, held if is_continuous else drawn, action)

        extras: dict[str, Any] = {}
        if actor.estimator is not None:
            extras |= actor.estimator.posterior(memory.sums)._asdict()
            extras |= {"surprise": memory.surprise.max(), "is_noise_free": is_noise_free}
        memory = actor.acted(memory, percept.obs, action)
        return action, Exploration(memory, jnp.asarray(False), trial_draw, noise, held), extras
