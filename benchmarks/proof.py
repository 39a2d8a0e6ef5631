"""Whether the verdict is true, and how `belief` copes with a real plant."""

import numpy as np
from common import REPOSITORY, SCORING_SEED, SEEDS, main, print_row

import quickstudy as qs
from quickstudy.core.episodes import slot_returns
from quickstudy.core.intervals import Estimate
from quickstudy.core.tasks import LATER
from quickstudy.sampling.request import run_key

CRANE, OVEN = (f"{REPOSITORY}/examples/{name}" for name in ("crane.py:Crane", "oven.py:Oven"))
PLANTS = {
    "crane": (CRANE, {"payload": "uniform(1,5)"}, 40),
    "oven": (OVEN, {"power": "loguniform(1000,4000)", "loss": "uniform(4,12)"}, 120),
}
BRIEFLY = {
    "maml": (qs.MAML(meta_batch_size=10, fast_batch_size=10), 2),
    "rl2": (qs.RL2(), 3),
    "belief": (qs.Belief(), 2),
}
STEPS, TASKS = 30_000, 200


def plant(name, **options):
    return qs.tasks(PLANTS[name][0], vary=PLANTS[name][1], **options)


def trained(run, algorithm, tasks, seed, steps=STEPS):
    if not run.exists():
        qs.train(algorithm, tasks, steps=steps, seed=seed, workers=0, out=run)
    return qs.load(run)


def played(agent, family, count=TASKS, course=lambda task: task):
    with qs.Sampler(family, workers=0) as sampler:
        tasks = sampler.draw(count, run_key(SCORING_SEED, "evaluate", 0), "test")
        actor, key = agent.algorithm.actor(agent.state), run_key(SCORING_SEED, "evaluate", 1)
        return sampler.episodes(actor, [*map(course, tasks)], key, slots=1)


def false_alarms(folder, seeds):
    """The payloads all but coincide, so no agent can be adapting to them."""
    family = qs.tasks(CRANE, vary={"payload": "uniform(3,3.001)"})
    for name, (algorithm, iterations) in BRIEFLY.items():
        found = []
        for seed in range(SEEDS[0], SEEDS[0] + 20):
            agent = qs.train(algorithm, family, iterations=iterations, seed=seed, workers=0)
            found.append(
                qs.evaluate(
                    agent,
                    family,
                    num_tasks=20,
                    episodes=2,
                    deterministic=False,
                    seed=seed,
                    workers=0,
                )
            )
        adapts, gains = sum(x.adapts for x in found), sum(x.gain.sign() > 0 for x in found)
        print_row(f"`{name}`, alike payloads", f"`adapts` {adapts} and a gain {gains} times in 20")


def true_alarms(folder, seeds):
    fast = qs.tasks("cheetah-vel")
    cases = [("crane", plant("crane"), x) for x in BRIEFLY] + [("cheetah-vel", fast, "rl2")]
    for name, family, method in cases:
        algorithm = qs.preset(method, family)
        steps = STEPS if method == "belief" else 500_000 if name == "crane" else 1_300_000
        agent = trained(folder / f"{name}-{method}-{seeds[0]}", algorithm, family, seeds[0], steps)
        found = qs.evaluate(
            agent, family, num_tasks=60, episodes=2, deterministic=False, seed=SCORING_SEED
        )
        text = (
            f"`adapts` is {found.adapts}: a swap gain of {found.swap_gain}, a gain of {found.gain}"
        )
        print_row(f"`{method}` on {name}", text)


def jumps(folder, seeds):
    """Against a plant that had the new conditions all along: at the same steps, and at its best."""

    def all_along(task):
        later = {key: values[1] for key, values in task[LATER]["values"].items()}
        return {**later, LATER: {**task[LATER], "values": {k: [x] for k, x in later.items()}}}

    for name, (*_, horizon) in PLANTS.items():
        # The oven's set-point jumps half-way, so its conditions jump at another step.
        every, quarter, ratios = 2 * horizon // 3, horizon // 4, []
        family = plant(name, redraw_every=every)
        for seed in seeds:
            agent = trained(folder / f"{name}-jumps-{seed}", qs.Belief(), family, seed)
            jumping, steady = (
                -played(agent, family, course=x).reward.mean(axis=(0, 1)) for x in (dict, all_along)
            )
            width = horizon // 12
            lowest = np.convolve(steady, np.ones(width) / width, "valid").min()
            cost, usual = (x[every + quarter :][:width].mean() for x in (jumping, steady))
            ratios.append(f"{cost / usual:.2f} and {cost / lowest:.2f}")
        print_row(
            f"{name}: cost a quarter episode after a jump, over the two steady costs",
            "; ".join(ratios),
        )


def noise_and_delay(folder, seeds):
    for name, noise in (("crane", 0.01), ("oven", [0.5, 0])):
        family, leads = plant(name, sensor_noise=noise, action_delay=1), []
        for seed in seeds:
            agents = (
                trained(
                    folder / f"{name}-noisy-{knows}-{seed}", qs.Belief(knows=knows), family, seed
                )
                for knows in ("estimate", "nothing")
            )
            leads.append(np.subtract(*(slot_returns(played(agent, family)) for agent in agents)))
        lead = Estimate.of(leads[0] if len(seeds) == 1 else np.array(leads)[..., 0])
        print_row(f"{name}, noise {noise} and a step of delay: the lead over blind", lead)


def worst_case(folder, seeds):
    family, found = plant("oven"), {}
    variants = {"usual": {}, "worst": {"worst_case": 0.1}, "oracle": {"knows": "truth"}}
    for name, options in variants.items():
        runs = (
            trained(folder / f"oven-{name}-{x}", qs.Belief(**options), family, x) for x in seeds
        )
        stages = [
            qs.evaluate(x, family, episodes=4, deterministic=False, seed=SCORING_SEED).curve[-1]
            for x in runs
        ]
        found[name] = np.mean([(x.returns.mean, x.worst) for x in stages], axis=0)
    text = "; ".join(f"{name} {mean:.0f} and {worst:.0f}" for name, (mean, worst) in found.items())
    print_row("oven: the mean and the worst 5%", text)


if __name__ == "__main__":
    rows = [false_alarms, true_alarms, jumps, noise_and_delay, worst_case]
    main(__doc__, rows, ["What", "Measured"], takes_seeds=True)
