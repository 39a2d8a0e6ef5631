"""SAC on Pendulum-v1 in each library. Each imports only what it needs, as that is timed too.

python benchmarks/pendulum_racers.py LIBRARY SEED [STEPS]

Without STEPS it prints how many steps its policy needs to score -200.
"""

import sys

import gymnasium as gym

CHECK_EVERY, MOST_STEPS, TARGET = 400, 20_000, -200
# Chosen by hand for a short race, and the same for all. RLtools keeps its own sizes.
RATE, GAMMA, TARGET_RATE, WIDTH, BATCH, WARM_UP = 5e-3, 0.97, 0.05, 64, 128, 400


def is_solved(act) -> bool:
    env, total, episodes = gym.make("Pendulum-v1"), 0.0, 30
    for episode in range(episodes):
        obs, _ = env.reset(seed=1000 + episode)
        for _ in range(200):
            obs, reward, *_ = env.step(act(obs))
            total += reward
    return total / episodes >= TARGET


def quickstudy(seed: int, steps: int | None):
    import quickstudy as qs

    algorithm = qs.SAC(
        hidden_sizes=(WIDTH, WIDTH),
        batch_size=BATCH,
        learning_rate=RATE,
        gamma=GAMMA,
        target_rate=TARGET_RATE,
        warmup_steps=WARM_UP,
        iteration_steps=CHECK_EVERY,
    )
    # It has no hook between iterations that gives the agent, so each check trains afresh.
    for total in [steps] if steps else range(2 * CHECK_EVERY, MOST_STEPS, CHECK_EVERY):
        tasks = qs.tasks("Pendulum-v1")
        agent = qs.train(algorithm, tasks, steps=total, seed=seed, validate_every=MOST_STEPS)
        yield total, agent.controller(deterministic=True).act


def sbx(seed: int, steps: int | None):
    from sbx import SAC

    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=RATE,
        gamma=GAMMA,
        tau=TARGET_RATE,
        batch_size=BATCH,
        learning_starts=WARM_UP,
        train_freq=40,
        gradient_steps=40,
        policy_kwargs={"net_arch": [WIDTH, WIDTH]},
        seed=seed,
    )
    while model.num_timesteps < (steps or MOST_STEPS):
        model.learn(CHECK_EVERY, reset_num_timesteps=False)
        yield model.num_timesteps, lambda obs: model.predict(obs, deterministic=True)[0]


def rltools(seed: int, steps: int | None):
    import numpy as np
    from rltools import SAC

    def make():
        env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
        env.reset(seed=seed)
        return env

    state = SAC(
        make,
        enable_evaluation=False,
        GAMMA=GAMMA,
        OPTIMIZER_ALPHA=RATE,
        CRITIC_POLYAK=1 - TARGET_RATE,
        N_WARMUP_STEPS=WARM_UP,
        STEP_LIMIT=MOST_STEPS,
    ).State(seed)
    for step in range(1, (steps or MOST_STEPS) + 1):
        state.step()
        if step % CHECK_EVERY == 0:
            yield step, lambda obs: 2 * np.array(state.action(obs))


if __name__ == "__main__":
    library, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None
    checks = {"quickstudy": quickstudy, "sbx": sbx, "rltools": rltools}[library](seed, steps)
    print(next((taken for taken, act in checks if not steps and is_solved(act)), ""))
