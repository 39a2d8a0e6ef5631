"""`belief`'s replay: whole trials go in, and come out with the beliefs that it would have now."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from quickstudy.algorithms.trials.reward_units import RewardUnits
from quickstudy.core.types import Rollout
from quickstudy.data.replay import Replay, Transitions
from quickstudy.nets.estimator import Estimator, Transition
from quickstudy.nets.evidence import running_sums, twice
from quickstudy.nets.features import action_features
from quickstudy.nets.situation import Features, Recent
from quickstudy.traces import kept


class View(NamedTuple):
    """What the policy acts on."""

    situation: Float[Array, "rows situation"]
    belief: Float[Array, "rows belief"]
    mask: Float[Array, "rows flags"] | None


class Steps(NamedTuple):
    """Trial after trial, as the networks take them."""

    now: View
    next: View  # the true successor's, also at a time limit
    transition: Transition
    reward: Float[Array, " rows"]
    discount: Float[Array, " rows"]  # zero after a termination, or a time limit that a clock shows
    task: Float[Array, "rows task"]
    begins: Bool[Array, " rows"]  # a trial
    sums: Float[Array, "rows 2 channels"] | None  # of the evidence before the step


def with_trials(replay: Replay, trials: Rollout) -> Replay:
    """`trials` are [trials, T], with each one's task in `info`. Each counts as one episode."""
    begins = np.broadcast_to(np.arange(trials.valid.shape[1]) == 0, trials.valid.shape)
    recent = {name: trials.extras[name] for name in Recent._fields if name in trials.extras}
    info = {
        **trials.info,
        **recent,
        "begins": begins,
        "ended": trials.terminated | trials.truncated,
        "is_over": trials.terminated | (trials.truncated & has_clock(trials)),
    }
    kept = trials._replace(first=begins, info=info, extras={}, memory=None)
    in_one_ring = jax.tree.map(lambda x: np.asarray(x)[trials.valid][None], kept)
    return replay.added(in_one_ring, np.zeros(1, int))


def has_clock(trials: Rollout) -> bool:
    """Whether an observation counts the steps.

    Then no state past the time limit is ever trained, so that has to be an end (Pardo et al. 2018).
    """
    changes = (trials.final_obs - trials.obs)[trials.valid]
    starts = trials.obs[trials.valid & trials.first]
    is_steady = np.isclose(changes, changes[:1], rtol=0.01, atol=0).all(axis=0) & (changes[0] != 0)
    return bool((is_steady & (starts == starts[:1]).all(axis=0)).any())


def replayed(
    replay: Replay,
    rows: int,
    rng: np.random.Generator,
    features: Features,
    estimator: Estimator | None,
    units: RewardUnits,
    gamma: float,
) -> tuple[Steps, int]:
    """Random trials, repeated to fill `rows` if they are few, and how many rows are no repeat."""
    rings, places = replay.whole_episodes(rng, rows)
    filled = np.resize(rings, rows), np.resize(places, rows)
    stored = replay.transitions(*filled), replay.info(*filled)
    return _as_steps(*stored, features, estimator, units, gamma), len(places)


@partial(jax.jit, static_argnames="gamma")
@kept
def _as_steps(
    stored: Transitions,
    info: dict[str, Array],
    features: Features,
    estimator: Estimator | None,
    units: RewardUnits,
    gamma: float,
) -> Steps:
    def one(
        step: Transitions, recent: Recent, ended: Bool[Array, ""]
    ) -> tuple[View, View, Transition]:
        action = action_features(features.action_space, step.action)
        after = recent.after(action, features.change(step.obs, step.final_obs), step.reward)
        now, following = (
            View(features.situation(obs, history), features.told(obs), features.mask(obs))
            for obs, history in ((step.obs, recent), (step.final_obs, after))
        )
        outcome = features.outcome(recent, after, ended)
        return now, following, Transition(now.situation, action, outcome, ended)

    recent, axis = features.no_history(), None
    if features.remembers:
        recent, axis = Recent(*(info[name] for name in Recent._fields)), 0
    now, following, transitions = jax.vmap(one, (0, axis, 0))(stored, recent, info["ended"])
    sums: Array | None = None
    if estimator is not None:
        start = jnp.asarray(estimator.memory.initial_state())
        terms = jax.vmap(estimator.memory.terms)(transitions.evidence(info["begins"]).inputs)
        sums, after = running_sums(start, terms, info["begins"])
        belief = jax.vmap(lambda each: estimator.posterior(each).vector())
        now, following = now._replace(belief=belief(sums)), following._replace(belief=belief(after))
        if not features.crosses_episodes:
            # Its trials have one episode, but a controller keeps its evidence for the next. So
            # the estimator learns from every other trial as if that were a second episode.
            again = twice(terms, info["begins"], after)
            is_second = (jnp.cumsum(info["begins"]) % 2 == 1) & ~info["begins"]
            sums = jnp.where(is_second[:, None, None], jnp.roll(again, 1, axis=0), sums)
    reward, discount = units(stored.reward, stored.terminated, gamma), gamma * ~info["is_over"]
    return Steps(now, following, transitions, reward, discount, info["task"], info["begins"], sums)
