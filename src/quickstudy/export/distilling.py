"""A smaller controller that imitates a trained one, by DAgger (Ross et al. 2011).

The student is `belief`'s actor with narrow layers, whatever the teacher is. It drives the
simulator, so it learns what the teacher would do in the very states that its own errors lead to.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.belief.actor import BeliefActor, BeliefState
from quickstudy.belief.estimator import Estimator, Posterior, Trust, running_sums
from quickstudy.belief.integral import Integrator
from quickstudy.belief.networks import Features, SoftPolicy
from quickstudy.core import activity
from quickstudy.core.episodes import slot_returns
from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Actor
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Percept, Rollout, Spec, Split
from quickstudy.learning.actors import HAND_OVER_MOVE, Action, Extras, Supervised, as_estimating
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.distributions import Categorical, Gaussian
from quickstudy.learning.updates import TrainState
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import Sampler

_ROUNDS, _ROUND_STEPS, _FEWEST_TRIALS = 5, 8000, 4
_UPDATES, _BATCH_STEPS, _RATE = 1500, 1000, 6e-3  # a round's updates, their size, the first rate
_ESTIMATE_WEIGHT = 0.03
# The largest action noise. Without any, the student reads the conditions from its own actions.
_JITTER = 0.2
_SCORED_TASKS = (20, 100)
_NARROWEST, _WIDEST = 8, 64

Networks = tuple[SoftPolicy, Estimator | None]
Draw = Callable[[int, PRNGKeyArray, Split], Sequence[Task]]


@runtime_checkable
class SharesFeatures(Protocol):
    """A teacher whose input scales the student can take over."""

    def shared_features(self) -> Features: ...


class Distilled(NamedTuple):
    student: BeliefActor
    returns: np.ndarray  # of an episode, [teacher and student, tasks]
    steps: int


class Labeller(eqx.Module):
    """Runs teacher and student on every step. It records the student's inputs and their labels."""

    teacher: Any
    student: BeliefActor
    teacher_drives: Bool[AnyArray, ""]

    def initial_memory(self) -> Any:
        return self.teacher.initial_memory(), self.student.initial_memory(), np.float32(0)

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> tuple[Action, Any, Extras]:
        (teacher_memory, own, jitter), student = memory, self.student
        teacher_key, level_key, jitter_key = jax.random.split(key, 3)
        wanted, teacher_memory, target = self.teacher.act(teacher_memory, percept, teacher_key)
        if isinstance(self.teacher, BeliefActor) and self.teacher.specifications.tracked:
            # The student has an integrator of its own, so it must not learn the teacher's.
            teacher_memory = teacher_memory._replace(integrator=Integrator.empty(student.features))
        extras = {"wanted": wanted}
        if student.estimator is not None:
            extras["evidence"] = student.transition(own, percept)[0].inputs
            if student.estimator.space is not None:
                extras |= {name: target[name] for name in Posterior._fields}
        own = student.perceived(own, percept)
        extras["situation"] = student.features.situation(percept.obs, own and own.recent)
        chosen = student.distribution(own, percept, student.belief(own, percept.obs))
        if isinstance(chosen, Categorical):
            action = jnp.where(self.teacher_drives, wanted, chosen.sample(jitter_key))
        else:
            jitter = jnp.where(percept.first, _JITTER * jax.random.uniform(level_key) ** 3, jitter)
            action = jnp.where(self.teacher_drives, wanted, chosen.mode())
            action = jnp.clip(action + jitter * jax.random.normal(jitter_key, action.shape), -1, 1)
        action = student.allowed(own, action)
        if isinstance(self.teacher, Supervised):
            teacher_memory = self.teacher.applied(teacher_memory, action)
        return action, (teacher_memory, student.acted(own, percept.obs, action), jitter), extras


def distilled(
    teacher: Actor,
    sampler: Sampler,
    draw: Draw,
    flash_bytes: Callable[[Actor], int],
    most_bytes: float,
) -> Distilled:
    spec, remembers = sampler.spec, teacher.initial_memory() is not None
    quota = 1 + remembers  # a memory also has to cross the end of an episode
    trials = max(_ROUND_STEPS // (quota * spec.horizon), _FEWEST_TRIALS)
    keys = (run_key(0, "adapt", number) for number in range(4 * _ROUNDS))

    def play(actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray) -> Rollout:
        found = sampler.episodes(actor, tasks, key, slots=1, quota=quota)
        return as_rows(found._replace(memory=None))

    estimating = as_estimating(teacher)
    spec = dataclasses.replace(spec, task=None if estimating is None else estimating.task_space)
    if isinstance(teacher, SharesFeatures):
        build, features = partial(_student, spec, estimating is not None), teacher.shared_features()
    else:
        build = partial(_student, spec, remembers)
        features = Features.empty(spec, remembers=remembers, told_task=False)
        _widest(partial(build, features), flash_bytes, most_bytes)  # refuse before any step
        features = features.updated(play(teacher, draw(trials, next(keys), "train"), next(keys)))
    student = _widest(partial(build, features), flash_bytes, most_bytes)

    assert isinstance(student.policy, SoftPolicy)
    state: TrainState[Networks] = TrainState.of((student.policy, student.estimator))
    rng, played = np.random.default_rng(0), []
    for number in range(_ROUNDS):
        with activity.doing(f"distilling, round {number + 1} of {_ROUNDS}"):
            labeller = Labeller(teacher, student, np.array(number == 0))
            played.append(play(labeller, draw(trials, next(keys), "train"), next(keys)))
            # Repeated to one size, so that the updates compile once.
            data = jax.tree.map(lambda *x: np.concatenate((x * _ROUNDS)[:_ROUNDS]), *played)
            size = max(_BATCH_STEPS // data.valid.shape[1], 2)
            order = rng.integers(len(played) * trials, size=(_UPDATES, size))
            done = (number + np.arange(_UPDATES) / _UPDATES) / _ROUNDS
            state = _fitted(state, features, data, order, np.float32(_RATE * (1 - done)))
            policy, estimator = state.parameters
            student = dataclasses.replace(student, policy=policy, estimator=estimator)

    steps = sampler.usage.env_steps
    tasks, key = draw(int(np.clip(trials, *_SCORED_TASKS)), next(keys), "test"), next(keys)
    with activity.doing("scoring"):
        returns = [slot_returns(play(actor, tasks, key)) / quota for actor in (teacher, student)]
    return Distilled(student, np.array(returns), steps)


def imitation_loss(networks: Networks, features: Features, trial: Rollout) -> Float[Array, ""]:
    """The distance from the teacher's action, and from its estimate if it has one."""
    (policy, estimator), extras, loss = networks, trial.extras, jnp.zeros(len(trial.valid))
    beliefs = jax.vmap(features.told)(trial.obs)
    if estimator is not None:
        start, begins = estimator.memory.initial_state(), np.zeros(len(loss) - 1, bool)
        evidence = jax.vmap(estimator.memory.encode)(extras["evidence"][1:])
        sums = running_sums(start, evidence, begins)[1]
        own = jax.vmap(estimator.posterior)(jnp.concatenate([start[None], sums]))
        beliefs = jax.vmap(Posterior.vector)(own)
        if estimator.space is not None:
            target = Posterior(*(extras[name] for name in Posterior._fields))
            target = target._replace(std=jnp.where(trial.valid[:, None], target.std, 1))
            loss = _ESTIMATE_WEIGHT * jax.vmap(_divergence)(target, own)

    def distance(situation: Array, belief: Array, obs: Array, wanted: Action) -> Array:
        found = policy(jnp.concatenate([situation, belief]), features.mask(obs))
        if isinstance(found, Categorical):
            return jnp.minimum(-found.log_prob(wanted), 30)  # padding may allow no action
        return jnp.sqrt(jnp.mean((found.mode() - jnp.clip(wanted, -1, 1)) ** 2) + 1e-4)

    loss += jax.vmap(distance)(extras["situation"], beliefs, trial.obs, extras["wanted"])
    return jnp.where(trial.valid, loss, 0).mean()


def _divergence(target: Posterior, own: Posterior) -> Float[Array, ""]:
    theirs, ours = (Gaussian(x.mean, jnp.log(x.std)) for x in (target, own))
    return theirs.kl(ours) - jnp.exp(target.log_probs) @ own.log_probs


@jax.jit
def _fitted(
    state: TrainState[Networks], features: Features, data: Rollout, order: Array, rates: Array
) -> TrainState[Networks]:
    def loss(networks: Networks, trials: Rollout) -> Float[Array, ""]:
        return jax.vmap(imitation_loss, (None, None, 0))(networks, features, trials).mean()

    def update(state: TrainState[Networks], step: tuple[Array, Array]) -> Any:
        trials = jax.tree.map(lambda x: x[step[0]], data)
        return state.stepped(jax.grad(loss)(state.parameters, trials), step[1], 1.0), None

    return jax.lax.scan(update, state, (order, rates))[0]


def _student(spec: Spec, is_estimated: bool, features: Features, width: int) -> BeliefActor:
    estimator_key, policy_key = jax.random.split(run_key(0, "init"))
    estimator, beliefs, size = None, features.told_size, spec.task.size if spec.task else 0
    if is_estimated:
        sizes = (math.ceil(0.75 * width), math.ceil(0.375 * width))
        estimator = Estimator(features, spec.task, *sizes, predicts=False, key=estimator_key)
        beliefs = estimator.belief_size
    inputs = features.situation_size + beliefs
    policy = SoftPolicy(inputs, (width, width), spec.action, key=policy_key)
    # No tempering: the teacher's estimates, which are the labels, are calibrated already.
    trust = Trust(np.ones(size, np.float32), np.zeros(size, np.float32))
    start = BeliefState.empty(features, estimator)
    move = np.full(spec.action.policy_action[0], HAND_OVER_MOVE, np.float32)
    return BeliefActor(features, policy, estimator, trust, np.zeros((), np.float32), move, start)


def _widest(
    build: Callable[[int], BeliefActor], flash_bytes: Callable[[Actor], int], most_bytes: float
) -> BeliefActor:
    """The widest student that fits. Wider layers take more weights, and no more code."""

    def weight_bytes(actor: BeliefActor) -> int:
        return sum(x.nbytes for x in jax.tree.leaves((actor.policy, actor.estimator)))

    # Untrained biases are all zero, and would take no room.
    rng, narrowest = np.random.default_rng(0), build(_NARROWEST)
    policy, estimator = jax.tree.map(
        lambda x: rng.random(x.shape, np.float32), (narrowest.policy, narrowest.estimator)
    )
    fewest = flash_bytes(dataclasses.replace(narrowest, policy=policy, estimator=estimator))
    if fewest > most_bytes:
        raise InputError(
            f"No controller for this plant fits. Give --max-kilobytes {math.ceil(fewest / 1000)} "
            "or more."
        )
    room = most_bytes - fewest + weight_bytes(narrowest)
    students = map(build, range(_WIDEST, _NARROWEST - 1, -2))
    return next(student for student in students if weight_bytes(student) <= room)
