"""`belief`'s actors: the one that is deployed, and the one that explores in training."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.estimator import Estimator, Posterior, Sums, Transition, Trust
from quickstudy.belief.networks import Features, Recent, SoftPolicy
from quickstudy.core.spaces import Box
from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.distributions import Categorical
from quickstudy.learning.features import action_features

_SURPRISE_RATE = 0.15  # the share of the running surprise that a step replaces
_NEWS, _NEWS_SHARE = 2, 0.2  # a move of the estimate: in its standard deviations, or in probability
_CALM_TRIALS, _QUIET_TRIALS = 0.25, 0.5  # the calm ones are among the quiet ones
_WRONG_BY = 0.3  # standard deviations of the prior
_NEW_ERROR_CHANCE, _QUIET_NEW_ERROR_CHANCE = 0.1, 0.03  # in a step
_NEW_RANDOM_CHANCE = 0.3  # white noise would hardly move a slow plant


class Anchor(NamedTuple):
    """The evidence at the last review that found news in it."""

    sums: Sums
    posterior: Posterior
    steps: Float[AnyArray, ""]  # since the last review


class BeliefState(NamedTuple):
    """All that the actor carries from one step to the next. It stays bounded for ever."""

    sums: Sums | None
    anchor: Anchor | None
    surprise: Float[AnyArray, " outcome"]
    recent: Recent
    obs: Float[AnyArray, " obs"]  # this and the action are the last step's
    action: Float[AnyArray, " action"]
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
    """It takes the likeliest action. The oracle and the blind control have no estimator."""

    features: Features
    policy: SoftPolicy
    estimator: Estimator | None
    trust: Trust  # what calibrates the posterior that a user is shown
    usual_surprise: Float[AnyArray, ""]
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
        # One failed reading would be evidence that takes thousands of steps to forget.
        is_wild = features.is_wild(memory.obs, percept.obs, percept.reward)
        after = memory._replace(
            recent=_where(percept.first | is_wild, features.no_history(), recent)
        )
        if estimator is not None:
            kept, anchor = self._reviewed(memory)
            sums = estimator.memory.step(kept, step.evidence(np.False_))[0]
            is_idle = is_wild | (percept.first & (not features.crosses_episodes))
            after = after._replace(sums=_where(is_idle, kept, sums), anchor=anchor)
        if estimator is not None and estimator.predictor is not None:
            error = estimator.errors(estimator.posterior(memory.sums), step)
            news = jnp.log1p((error.mean * jnp.exp(-error.log_std)) ** 2) - memory.surprise
            surprise = memory.surprise + _SURPRISE_RATE * estimator.observed(step) * news
            after = after._replace(surprise=surprise)
        return _where(memory.is_pending, after, memory)._replace(is_pending=jnp.asarray(False))

    def _reviewed(self, memory: BeliefState) -> tuple[Sums, Anchor]:
        """Now and then, drop the latest evidence unless it has moved the estimate.

        This is adaptive control's dead zone. At rest, a trickle of evidence that means nothing
        would in time replace all that is known.
        """
        assert memory.anchor is not None
        (old_sums, old, steps), now = memory.anchor, self.posterior(memory)
        shifts = jnp.abs(jnp.exp(now.log_probs) - jnp.exp(old.log_probs))
        is_news = (jnp.abs(now.mean - old.mean) >= _NEWS * old.std).any()
        is_news |= (shifts > _NEWS_SHARE).any() | self.is_unfamiliar(memory)
        is_due = steps >= self.features.review_steps
        sums, posterior = _where(is_due & is_news, (memory.sums, now), (old_sums, old))
        anchor = Anchor(sums, posterior, jnp.where(is_due, 0, steps) + 1)
        return _where(is_due, sums, memory.sums), anchor

    def transition(self, memory: BeliefState, percept: Percept) -> tuple[Transition, Recent]:
        features = self.features
        reward = jnp.zeros(()) if features.hides_reward else percept.reward
        change = features.change(memory.obs, percept.obs)
        recent = memory.recent.after(memory.action, change, reward)
        situation = features.situation(memory.obs, memory.recent)
        outcome = features.outcome(memory.recent, recent, percept.first)
        return Transition(situation, memory.action, outcome, percept.first), recent

    def acted(self, memory: Any, obs: Float[Array, " obs"], action: Action) -> Any:
        if memory is None:
            return None
        action = action_features(self.features.action_space, action)
        obs = self.features.layout.vector(obs)
        return memory._replace(obs=obs, action=action, is_pending=jnp.asarray(True))

    def overruled(self, memory: Any, action: Action) -> Any:
        """As if it had just taken this action."""
        features = action_features(self.features.action_space, action)
        return memory and memory._replace(action=features)

    def belief(self, memory: Any, obs: Float[Array, " obs"]) -> Float[Array, " belief"]:
        if self.estimator is None:
            return self.features.told(obs)
        return self.estimator.posterior(memory.sums).vector()

    def distribution(self, memory: Any, percept: Percept, belief: Float[Array, " belief"]) -> Any:
        situation = self.features.situation(percept.obs, memory and memory.recent)
        found = self.policy(jnp.concatenate([situation, belief]), self.features.mask(percept.obs))
        if percept.action_mask is not None and isinstance(found, Categorical):
            return found.masked(percept.action_mask)
        return found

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
    is_new: Bool[AnyArray, ""]
    boldness: Float[AnyArray, ""]  # of the trial, uniform in [0, 1)
    error: Float[AnyArray, " numbers"]
    held: Float[AnyArray, " action"]  # the random action, of a continuous space


class Explorer(eqx.Module):
    """It draws its actions, and acts on a belief that is a little wrong on purpose.

    Otherwise the actions would give the task away, and the estimator would learn to read them in
    place of the plant, and so confirm its own guess. Quiet trials take the likeliest action, so
    that it also meets a plant at rest in the wrong place. Calm ones are just like deployment.
    """

    actor: BeliefActor
    is_random: Bool[AnyArray, ""]

    def initial_memory(self) -> Exploration:
        actor = self.actor
        shapes = (
            (),
            actor.estimator.numbers if actor.estimator else 0,
            actor.features.action_space.size,
        )
        zeros = (np.zeros(shape, np.float32) for shape in shapes)
        return Exploration(actor.initial_memory(), np.ones((), bool), *zeros)

    def act(
        self, state: Exploration, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Exploration, Extras]:
        actor, (memory, is_new, boldness, error, held) = self.actor, state
        chance_key, error_key, action_key = jax.random.split(key, 3)
        chances = jax.random.uniform(chance_key, (3 + len(held),))
        boldness = jnp.where(is_new, chances[0], boldness)
        is_calm, is_quiet = boldness < _CALM_TRIALS, boldness < _QUIET_TRIALS
        errs_anew = chances[1] < jnp.where(is_quiet, _QUIET_NEW_ERROR_CHANCE, _NEW_ERROR_CHANCE)
        new_error = _WRONG_BY * jax.random.normal(error_key, error.shape) * ~is_calm
        error = jnp.where(is_new | errs_anew, new_error, error)

        memory = actor.perceived(memory, percept)
        belief = actor.belief(memory, percept.obs)
        belief += jnp.pad(error, (0, len(belief) - len(error)))
        distribution = actor.distribution(memory, percept, belief)
        drawn = random = distribution.sample(action_key)  # untrained, discrete choices are even
        if isinstance(actor.features.action_space, Box):
            is_due = is_new | (chances[2] < _NEW_RANDOM_CHANCE)
            random = held = jnp.where(is_due, 2 * chances[3:] - 1, held)
        action = jnp.where(self.is_random, random, jnp.where(is_quiet, distribution.mode(), drawn))

        extras = {} if memory is None else memory.recent._asdict()
        if actor.estimator is not None:
            extras |= actor.estimator.posterior(memory.sums)._asdict()
            extras |= {"surprise": memory.surprise.max(), "is_calm": is_calm}
        memory = actor.acted(memory, percept.obs, action)
        return action, Exploration(memory, jnp.asarray(False), boldness, error, held), extras


def _where(condition: Bool[Array, ""], chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
