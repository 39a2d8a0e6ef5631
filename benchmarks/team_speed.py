"""Print the speed of sampling a PettingZoo team, against a plain loop with the same policy.

python benchmarks/team_speed.py
"""

import jax
import numpy as np
from common import print_header, print_row
from mpe2 import simple_spread_v4
from sampling_speed import median_rates

import quickstudy as qs
from quickstudy.extras.teams.controller import TeamActor

NUM_ENVS, ROWS = 64, 50


def plain_loop(actor, key):
    """One call of the policy serves every agent of every environment."""

    @jax.jit
    def policy(obs, row):
        keys = jax.random.split(jax.random.fold_in(key, row), len(obs))
        return jax.vmap(lambda o, k: actor.act(None, qs.Percept(o, 0.0, False), k))(obs, keys)

    envs = [simple_spread_v4.parallel_env() for _ in range(NUM_ENVS)]
    seen = [env.reset(seed=number)[0] for number, env in enumerate(envs)]

    def loop() -> int:
        kept = []
        for row in range(ROWS):
            obs = np.array([x for each in seen for x in each.values()])
            actions, _, extras = policy(obs, np.int32(row))
            actions = np.asarray(actions).reshape(NUM_ENVS, -1).tolist()
            for number, env in enumerate(envs):
                step = env.step(dict(zip(env.agents, actions[number], strict=True)))
                seen[number] = step[0] if env.agents else env.reset()[0]
                kept.append(step)
            kept.append((obs, actions, np.asarray(extras["log_prob"])))
        return NUM_ENVS * ROWS

    return loop


if __name__ == "__main__":
    tasks, key = (
        qs.tasks("mpe2.simple_spread_v4:parallel_env"),
        jax.random.key(0, impl="philox4x32"),
    )
    team, algorithm = tasks.spec.team, qs.MAML()
    own = qs.Spec(team.seats[0].observation, team.seats[0].action, tasks.spec.horizon)
    actor = algorithm.actor(algorithm.init(own, key))
    shared = TeamActor((actor,), team)
    with qs.Sampler(tasks, num_envs=NUM_ENVS) as sampler:
        ours, plain = median_rates(
            lambda: sampler.rows(shared, [{}], key, slots=NUM_ENVS, rows=ROWS).valid.size,
            plain_loop(actor, key),
        )
    print_header("What", "quickstudy", "Compared with", "Ratio")
    what = f"Sampling `simple_spread`, {NUM_ENVS} environments"
    print_row(what, f"{ours:,.0f} steps/s", f"a plain loop {plain:,.0f}", f"{ours / plain:.2f}×")
