"""`belief`'s actors: the one that is deployed, and the one that explores in training."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.candidates import Candidates, Misfits, added
from quickstudy.belief.estimator import Estimator, Posterior, Sums, Transition, Trust, accumulate
from quickstudy.belief.integral import Integrator
from quickstudy.belief.networks import DeterministicPolicy, Features, Reach, Recent, SoftPolicy
from quickstudy.belief.tuning import TUNING
from quickstudy.core.spaces import Box
from quickstudy.core.specifications import Specifications
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.arrays import tree_where
from quickstudy.learning.distributions import Categorical, Gaussian
from quickstudy.learning.features import action_features

# A wild reading counts as a stuck one does, for one step, and beyond any threshold.
_WILD = np.array([[0], [0], [100]], np.float32)


class Anchor(NamedTuple):
    """The evidence that last passed the dead zone, and the estimate that it gave."""

    sums: Sums
    posterior: Posterior
    steps: Float[AnyArray, ""]  # since the dead zone was last applied
    misfits: Misfits | None = None


class BeliefState(NamedTuple):
    """All that the actor carries from one step to the next. It stays bounded for ever."""

    sums: Sums | None
    anchor: Anchor | None
    surprise: Float[AnyArray, "3 outcome"]  # see `_surprised`
    recent: Recent
    obs: Float[AnyArray, " obs"]  # of the last step
    action: Float[AnyArray, " action"]  # that was then applied, as features
    is_pending: Bool[AnyArray, ""]  # that step's result has not been taken in
    integrator: Integrator | None  # with --track
    has_acted: Bool[AnyArray, ""] | None  # with --max-rate, which the first action is free of
    misfits: Misfits | None = None  # of the candidates, summed

    @classmethod
    def empty(
        cls, features: Features, estimator: Estimator | None, candidates: Candidates | None = None
    ) -> "BeliefState":
        recent, sums = features.no_history(), estimator and estimator.memory.initial_state()
        surprise = np.zeros((3, features.outcome_size), np.float32)
        obs = np.zeros(features.layout.vector_size, np.float32)
        anchor, misfits = None, candidates and np.zeros(len(candidates.values), np.float32)
        if estimator is not None and sums is not None:
            sizes = (estimator.numbers, estimator.numbers, estimator.flags)
            nothing = Posterior(*(np.zeros(size, np.float32) for size in sizes))
            anchor = Anchor(sums, nothing, np.zeros((), np.float32), misfits)
        asked, no = features.specifications, np.zeros((), bool)
        integrator = Integrator.empty(features) if asked.tracked else None
        specified = integrator, no if asked.envelope else None
        return cls(sums, anchor, surprise, recent, obs, recent.actions[0], no, *specified, misfits)


class BeliefActor(eqx.Module):
    """Takes the likeliest action. The oracle and the blind control have no estimator.

    A step is `perceived`, then `distribution`, then `acted`. The blind control needs a memory
    only for the specifications.
    """

    features: Features
    policy: DeterministicPolicy | SoftPolicy
    estimator: Estimator | None
    trust: Trust  # calibrates the posterior that users see; the policy gets the raw one
    usual_surprise: Float[AnyArray, "3 outcome"]  # the thresholds of `unfamiliar`
    usual_move: Float[AnyArray, " action"]
    start: BeliefState | PerTask[BeliefState]
    reach: Reach | None = None  # of the critics' policy, if there is also a model
    candidates: Candidates | None = None

    def initial_memory(self) -> BeliefState | None:
        assert isinstance(self.start, BeliefState), "the sampler hands each slot its own task's"
        return self.apart_from_start()[1]

    def apart_from_start(self) -> tuple["BeliefActor", Any]:
        """And the first memory, so that a fresh actor and an adapted one share a compiled step."""
        asked = self.specifications
        has_memory = self.features.remembers or asked.tracked or asked.envelope
        return replace(self, start=None), self.start if has_memory else None  # type: ignore[arg-type]

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> tuple[Action, Any, Extras]:
        memory, shown = self.integrated(self.doubted(self.perceived(memory, percept)), percept)
        action = self.distribution(memory, shown, self.belief(memory, percept.obs)).mode()
        action = self.allowed(memory, self.stretched(action))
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
            sums = accumulate(kept.sums, estimator.memory.encode(step.inputs), np.False_)
            is_ignored = is_outlier | (percept.first & (not features.crosses_episodes))
            after = after._replace(sums=tree_where(is_ignored, kept.sums, sums), anchor=anchor)
        if estimator is not None and self.candidates is not None:
            before = features.history(memory.obs, memory.recent)
            now = features.history(percept.obs, recent)
            network = estimator.posterior(memory.sums).vector()
            missed = self.candidates.misfits(before, now, percept.reward, network)
            missed = jnp.where(is_outlier | percept.first, 0, missed)
            after = after._replace(misfits=added(kept.misfits, missed))
        if estimator is not None and self.detects_unfamiliar:
            error = estimator.prediction_errors(estimator.posterior(memory.sums), step)
            repeats = features.layout.vector(percept.obs) == memory.obs
            surprise = _surprised(memory.surprise, error, jnp.append(repeats, np.zeros(2, bool)))
            surprise += _WILD * is_outlier
            surprise = jnp.where(estimator.observed(step)[None], surprise, memory.surprise)
            after = after._replace(surprise=surprise)
        return tree_where(memory.is_pending, after, memory)._replace(is_pending=jnp.asarray(False))

    def doubted(self, memory: Any) -> Any:
        """Adaptive control's covariance resetting. Training shows it no jumps, so it is apart."""
        if not (self.detects_unfamiliar and self.features.long_history):
            return memory
        share = 1 - TUNING.doubt_rate * self.is_unfamiliar(memory)
        sums, misfits = jax.tree.map(lambda x: x * share, (memory.sums, memory.misfits))
        return memory._replace(sums=sums, misfits=misfits)

    def integrated(self, memory: Any, percept: Percept) -> tuple[Any, Percept]:
        """The memory after a step of integral action, and what the policy is then shown."""
        if not self.specifications.tracked:
            return memory, percept
        features, empty = self.features, Integrator.empty(self.features)
        integrator = tree_where(
            percept.first, empty, memory.integrator.after(features, percept.obs)
        )
        shown = percept._replace(obs=integrator.shown(features, percept.obs))
        return memory._replace(integrator=integrator), shown

    def stretched(self, action: Action) -> Action:
        return action if self.reach is None else self.reach.outward(action)

    def allowed(self, memory: Any, action: Action) -> Action:
        """Within the limits on actions, and on their rates."""
        if (envelope := self.specifications.envelope) is None:
            return action
        return jnp.clip(action, *envelope.window(memory.action, memory.has_acted, jnp))

    def _dead_zone(self, memory: BeliefState) -> tuple[Any, Anchor]:
        """Adaptive control's dead zone: drop the latest evidence unless it moved the estimate.

        At rest, uninformative evidence would otherwise in time replace all that is known.
        """
        assert memory.anchor is not None
        (old_sums, old, steps, old_misfits), now = memory.anchor, self.posterior(memory)
        shifts = jnp.abs(jnp.exp(now.log_probs) - jnp.exp(old.log_probs))
        has_moved = (jnp.abs(now.mean - old.mean) >= TUNING.dead_zone_stds * old.std).any()
        has_moved |= (shifts > TUNING.dead_zone_probability).any() | self.is_unfamiliar(memory)
        is_due = steps >= self.features.dead_zone_steps
        latest, earlier = (memory.sums, memory.misfits), (old_sums, old_misfits)
        passed, posterior = tree_where(is_due & has_moved, (latest, now), (earlier, old))
        anchor = Anchor(passed[0], posterior, jnp.where(is_due, 0, steps) + 1, passed[1])
        sums, misfits = tree_where(is_due, passed, latest)
        return memory._replace(sums=sums, misfits=misfits), anchor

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
        memory = self.applied(memory, action)
        if memory.integrator is not None:
            space, envelope = self.features.action_space, self.specifications.envelope
            low, high = map(np.array, envelope[:2]) if envelope else (-1, 1)
            is_inside = (memory.action > low + 0.02) & (memory.action < high - 0.02)
            is_free = is_inside.any() | (not isinstance(space, Box))
            memory = memory._replace(integrator=memory.integrator._replace(is_in_control=is_free))
        return memory._replace(obs=self.features.layout.vector(obs), is_pending=jnp.asarray(True))

    # The protocol `learning.actors.Supervised`.

    @property
    def specifications(self) -> Specifications:
        return self.features.specifications

    def applied(self, memory: Any, action: Action) -> Any:
        """The memory, had this action reached the plant in place of the last one."""
        if memory is None:
            return None
        action = action_features(self.features.action_space, action)
        if (integrator := memory.integrator) is not None:
            is_own = (jnp.abs(action - memory.action) < TUNING.override_distance).all()
            integrator = integrator._replace(is_in_control=integrator.is_in_control & is_own)
        has_acted = None if memory.has_acted is None else jnp.asarray(True)
        return memory._replace(action=action, integrator=integrator, has_acted=has_acted)

    def interrupted(self, memory: Any) -> Any:
        """The memory after a step with no reading. The next one does not follow the last."""
        if memory is None:
            return None
        return memory._replace(is_pending=jnp.asarray(False), recent=self.features.no_history())

    def belief(self, memory: Any, obs: Float[Array, " obs"]) -> Float[Array, " belief"]:
        if self.estimator is None:
            return self.features.told(obs)
        return self.raw_posterior(memory).vector()

    def raw_posterior(self, memory: Any) -> Posterior:
        assert self.estimator is not None
        posterior, numbers = self.estimator.posterior(memory.sums), self.estimator.numbers
        if self.candidates is None:
            return posterior
        refined = self.candidates.refined(posterior.vector(), memory.misfits)
        return posterior._replace(mean=refined[:numbers], std=refined[-numbers:])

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
        posterior, space = self.raw_posterior(memory), self.task_space
        return posterior if space is None else posterior.tempered(self.trust, space)

    def is_unfamiliar(self, memory: BeliefState) -> Bool[AnyArray, ""]:
        return (jnp.abs(memory.surprise) > self.usual_surprise).any()


def _surprised(
    surprise: Float[Array, "3 outcome"], error: Gaussian, repeats: Bool[Array, " outcome"]
) -> Float[Array, "3 outcome"]:
    """Moving averages of the prediction error: its size, its sign, and that of a stuck reading."""
    size, drift, frozen = surprise
    stds = error.mean * jnp.exp(-error.log_std)
    expected = jnp.abs(error.mean) + jnp.exp(error.log_std) - TUNING.frozen_allowance
    return jnp.stack(
        [
            size + TUNING.surprise_rate * (jnp.log1p(stds**2) - size),
            drift + TUNING.drift_rate * (jnp.clip(stds, -3, 3) - drift),
            repeats * ((1 - TUNING.drift_rate) * frozen + jnp.clip(expected, 0, 1)),
        ]
    )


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

        memory, shown = actor.integrated(actor.perceived(memory, percept), percept)
        belief = actor.belief(memory, percept.obs)
        belief += jnp.pad(noise, (0, len(belief) - len(noise)))
        distribution = actor.distribution(memory, shown, belief)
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
            action = actor.stretched(jnp.where(is_greedy, distribution.mode(), drawn))
        action = jnp.where(self.is_random, held if is_continuous else drawn, action)
        action = actor.allowed(memory, action)

        extras: dict[str, Any] = {"is_noise_free": is_noise_free}
        if actor.estimator is not None:
            extras |= actor.raw_posterior(memory)._asdict()
            extras["surprise"] = memory.surprise
        memory = actor.acted(memory, percept.obs, action)
        return action, Exploration(memory, jnp.asarray(False), trial_draw, noise, held), extras
