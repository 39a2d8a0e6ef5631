"""Print each update's share of this machine's matrix-multiply peak. Run nothing else meanwhile."""

import dataclasses
import math
import time
from functools import partial
from statistics import median

import jax
import numpy as np
from common import REPOSITORY, print_header, print_row
from jax.extend.core import jaxprs_in_params

import quickstudy as qs
from quickstudy.belief import critic_route
from quickstudy.belief.options import settings_for
from quickstudy.belief.state import replayed_steps
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.replay import Transitions
from quickstudy.learning.updates import repeated
from quickstudy.methods.off_policy import loop, sac

BLOCK, ROUNDS, SIDE = 40, 15, 1024
rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def operations(jaxpr) -> int:
    """Of its matrix products. A loop's body counts once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        total += sum(map(operations, jaxprs_in_params(equation.params)))
    return total


def sac_updates(width: int, rows: int):
    options, spec = qs.SAC(hidden_sizes=(width, width)), qs.tasks("Pendulum-v1").spec
    state, draw = options.init(spec, jax.random.key(0)), partial(normal, BLOCK, rows)
    samples = Transitions(draw(3), draw(1), draw(), draw(3), draw() > 3), draw(2, 1), draw()[:, :2]
    settings = (sac.update, options, ObservationLayout.of(spec.observation))
    updates = partial(repeated, loop._update_on_sample, settings)
    return updates, (state.learner, state.scales, samples, BLOCK)


def belief_updates():
    vary, options = {"payload": qs.uniform(1, 5)}, qs.Belief(route="critic")
    tasks = qs.tasks(f"{REPOSITORY}/examples/crane.py:Crane", vary=vary)
    key, shape = jax.random.key(0), (BLOCK, options.batch_size)
    spec = dataclasses.replace(tasks.spec, task=tasks.task_space())
    with qs.Sampler(tasks) as sampler:
        sampler.spec = spec
        state, _ = options.iterate(options.init(spec, key), sampler, key)
    steps, rows = replayed_steps(options, state, spec, rng)
    samples = rng.integers(rows, size=shape), normal(*shape, 2, 1), normal(*shape, 1)
    shared = steps, critic_route.Ahead(np.arange(len(steps.reward)), steps.reward, steps.discount)
    updates = partial(repeated, critic_route.update_sac, settings_for(options, spec))
    return updates, (state.sac, shared, samples, BLOCK)


def seconds(function, arguments) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


if __name__ == "__main__":
    print_header("An update of", "MFLOP", "Time", "Peak", "Share")
    product, square = jax.jit(lambda x: x @ x @ x @ x @ x), [jax.device_put(normal(SIDE, SIDE))]
    for what, (updates, arguments) in {
        "SAC, 2×256, batch 256": sac_updates(256, 256),
        "SAC, 2×64, batch 128": sac_updates(64, 128),
        "`belief`'s policy and critics, on the crane": belief_updates(),
    }.items():
        count, compiled = operations(jax.make_jaxpr(updates)(*arguments).jaxpr), jax.jit(updates)
        turns = [(seconds(compiled, arguments), seconds(product, square)) for _ in range(ROUNDS)]
        own, large = map(median, zip(*turns, strict=True))
        peak, own = 8 * SIDE**3 / large, own / BLOCK
        cells = (f"{own * 1e3:.2f} ms", f"{peak / 1e9:.0f} GFLOP/s", f"{count / own / peak:.0%}")
        print_row(what, f"{count / 1e6:.0f}", *cells)
