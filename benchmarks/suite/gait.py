"""`belief`'s defaults on cheetah-vel, for ten minutes. Run nothing else meanwhile."""

import tempfile

from plants import family

import quickstudy as qs

SEED = 11

if __name__ == "__main__":
    tasks, log = family("cheetah-vel"), []
    with tempfile.TemporaryDirectory() as folder:
        given = {"minutes": 10, "seed": SEED, "out": folder, "callback": log.append}
        agent = qs.train(qs.Belief(), tasks, **given)
    scores = qs.evaluate(agent, tasks, num_tasks=100, episodes=1, stages=0, seed=100 + SEED)
    print(f"{scores.curve[0].returns} after {log[-1]['env_steps']:,} steps")
