"""The oracle and the blind control, as they begin from what `belief` has learned.

From nothing, each would need as long as `belief` did. So a control takes over the replay, and every
network with its first layer rewired to the control's own inputs. It then learns on as usual.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from quickstudy.belief.model import PlantModel
from quickstudy.belief.model_route import Averaged, Modelling
from quickstudy.belief.networks import SAC, DeterministicPolicy, Features, Recent
from quickstudy.belief.options import Options
from quickstudy.belief.state import State, replayed_steps
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.options import default_for
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import Spec
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.replay import Columns
from quickstudy.learning.updates import TrainState

Rows = Float[np.ndarray, "rows _"]
Told = Callable[[Rows], Rows]  # from θ to the columns that an oracle observes


class Source(NamedTuple):
    """What a control begins from."""

    state: State  # `belief`'s, with a replay
    spec: Spec
    told: Told | None  # for the oracle


def as_control(options: Options, empty: State, source: Source) -> State:
    state, convert = source.state, partial(_own_columns, told=source.told)
    replay = empty.replay.filled_from(state.replay, partial(convert, features=empty.features))
    obs = replay.transitions(*replay.uniform_rows(np.random.default_rng(0), 10_000)).obs
    features = _own_features(empty.features, state.features, empty.features.layout.vector(obs, np))
    own = empty._replace(features=features, next_features=features, replay=replay)
    own = own._replace(units=state.units, multipliers=state.multipliers, trials=state.trials)
    old, new = (
        replayed_steps(options, x, source.spec, np.random.default_rng(0))[0] for x in (state, own)
    )
    if state.routes[0] == "critic":
        assert state.sac
        own = own._replace(sac=_rewired_sac(state.sac, old, new))
    if own.modelling and state.modelling:  # which also has the action's scale
        modelling = _rewired_modelling(own.modelling, state.modelling, old, new)
        own = own._replace(modelling=modelling)
    # These need no steps, so even a control that gets one iteration is fitted to its inputs.
    taken = default_for(options.updates_per_step, options, source.spec) * replay.written.sum()
    owed = np.array(min(taken / 4, TUNING.control_updates), np.float64)
    return own._replace(contest=state.contest and state.contest.settled(), updates_owed=owed)


class Rewiring(NamedTuple):
    """The best affine guess at a network's old inputs, from its new ones."""

    matrix: Float[np.ndarray, "new old"]
    offset: Float[np.ndarray, " old"]

    @classmethod
    def of(cls, old: list[Any], new: list[Any]) -> "Rewiring":
        """Both are lists of columns, on the same rows."""
        x, y = (np.hstack(each, dtype=float) for each in (new, old))
        matrix = np.linalg.lstsq(x - x.mean(axis=0), y - y.mean(axis=0), rcond=1e-4)[0]
        return cls(matrix, y.mean(axis=0) - x.mean(axis=0) @ matrix)

    def layer(self, weight: Any, bias: Any) -> tuple[np.ndarray, np.ndarray]:
        """Inputs after the old ones, such as a critic's action, keep their weights."""
        own, rest = np.split(np.asarray(weight), [len(self.offset)])
        found = np.vstack([self.matrix @ own, rest]), bias + self.offset @ own
        return np.asarray(found[0], np.float32), np.asarray(found[1], np.float32)

    def mlp(self, mlp: Any, linear: Any = None) -> tuple[Any, Any]:
        """A network, and the linear map that is added to it, if any."""
        weight, bias = self.layer(mlp.weights[0], mlp.biases[0])
        mlp = eqx.tree_at(lambda x: (x.weights[0], x.biases[0]), mlp, (weight, bias))
        if linear is not None:
            linear, bias = self.layer(linear, mlp.biases[-1])
            mlp = eqx.tree_at(lambda x: x.biases[-1], mlp, bias)
        return mlp, linear


def told_of(space: TaskSpace, tasks: Rows, told: Rows) -> Told:
    """From some tasks' θ, and what an oracle observes of them: numbers in the user's units."""

    def decoded(vectors: Rows) -> Rows:
        distinct, places = np.unique(vectors, axis=0, return_inverse=True)
        parts = (np.split(each, [space.numbers]) for each in distinct.astype(float))
        rows = np.array([space.flat_moments(x, 0 * x, flags, np)[0] for x, flags in parts])
        return rows[places.ravel()]

    scale = decoded(tasks).std(axis=0) + 1e-300
    matrix, offset = Rewiring.of([told], [decoded(tasks) / scale])
    return lambda vectors: (decoded(vectors) / scale @ matrix + offset).astype(np.float32)


def _own_columns(columns: Columns, features: Features, told: Told | None) -> Columns:
    """`belief`'s replay, as a control would have stored it."""
    if told is None:
        unused = () if features.keeps_history else [f"info/{x}" for x in Recent._fields]
        return {name: x for name, x in columns.items() if name not in unused}
    shown, tasks = told(columns["info/task"]), columns["info/task"][:, :0]
    seen = {name: np.hstack([columns[name], shown]) for name in ("obs", "final_obs")}
    return columns | seen | {"info/task": tasks}


def _own_features(empty: Features, source: Features, obs: Rows) -> Features:
    """`obs` are the control's. Any columns beyond the plant's own get their scale from those."""
    own, told = source.observations, obs[:, len(source.observations.mean) :]
    moments = np.append(own.mean, told.mean(axis=0)), np.append(own.variance, told.var(axis=0))
    names = ("whitener", "changes", "rewards", "reward_changes")
    kept = {name: getattr(source, name) for name in names}
    return replace(empty, observations=Normalizer(*moments, own.rows), **kept)


def _rewired_modelling(empty: Modelling, source: Modelling, old: Steps, new: Steps) -> Modelling:
    """`old` and `new` are the same steps, as `belief` and as the control see them."""
    assert old.response is not None
    policy: DeterministicPolicy = empty.policy.average
    theirs, is_told = source.policy.average, new.now.belief.shape[1] > 0
    history = np.asarray(old.response.before)
    history = np.asarray(jax.vmap(theirs.scale.within)(history))
    inputs = [history[:, : policy.reads], new.now.belief]
    rewiring = Rewiring.of([history, _belief_for(old, new)], inputs)
    parts = *rewiring.mlp(theirs.mlp, theirs.linear), theirs.scale
    policy = eqx.tree_at(lambda x: (x.mlp, x.linear, x.scale), policy, parts)
    learner = Averaged.of(policy)
    if not is_told:  # its policy has far to go, so the learning rate starts anew
        return source._replace(policy=learner)
    model = Averaged.of(_told_model(source.model.average, Rewiring.of([old.task], inputs[1:])))
    trained = learner.trained.after_steps(source.policy.trained.steps)
    return source._replace(model=model, policy=learner._replace(trained=trained))


def _told_model(model: PlantModel, task: Rewiring) -> PlantModel:
    def last_inputs(mlp: Any) -> Rewiring:
        others, (told, size) = len(mlp.weights[0]) - len(task.offset), task.matrix.shape
        rows = [[np.eye(others), np.zeros((others, size))], [np.zeros((told, others)), task.matrix]]
        return Rewiring(np.block(rows), np.pad(task.offset, (others, 0)))

    dynamics, linear = last_inputs(model.dynamics).mlp(model.dynamics, model.linear)
    outcomes, gate = (
        last_inputs(model.outcomes).mlp(model.outcomes)[0],
        task.layer(model.gate, 0)[0],
    )
    parts = dynamics, linear, outcomes, gate
    if model.limits is not None:
        limits = last_inputs(model.limits[0]).mlp(*model.limits)
        model = eqx.tree_at(lambda x: x.limits, model, limits)
    return eqx.tree_at(lambda x: (x.dynamics, x.linear, x.outcomes, x.gate), model, parts)


def _rewired_sac(source: SAC, old: Steps, new: Steps) -> SAC:
    seen = [old.now.situation, _belief_for(old, new)]

    def rewired(network: Any, rewiring: Rewiring) -> Any:
        return eqx.tree_at(lambda x: x.mlp, network, rewiring.mlp(network.mlp)[0])

    policy = rewired(source.average_policy, Rewiring.of(seen, [new.now.inputs]))
    rewiring = Rewiring.of([*seen, old.task], [new.now.inputs, new.task])
    critics = tuple(rewired(each, rewiring) for each in source.target_critics)
    trained = TrainState.of(policy).after_steps(source.policy.steps)
    return SAC(trained, policy, TrainState.of(critics), critics, source.log_temperature)


def _belief_for(old: Steps, new: Steps) -> Rows:
    """`belief`'s own. For an oracle it is the truth, with the spread of a sure estimate."""
    belief, size = np.asarray(old.now.belief), old.task.shape[1]
    if not new.now.belief.shape[1]:
        return belief
    sure = np.quantile(belief[:, size:], 0.1, axis=0)
    return np.hstack([old.task, np.tile(sure, (len(belief), 1))])
