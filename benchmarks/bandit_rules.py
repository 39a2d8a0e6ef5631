"""Classical bandit rules, played on our own `bandit` through the sampler. They check the task.

As in the RL² paper, each arm starts from one success and one failure, and UCB1's constant is tuned.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import quickstudy as qs
from quickstudy.core.intervals import Estimate

ARMS = 5
BATCH = 4000
UCB_CONSTANTS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)


class Rule(eqx.Module):
    name: str = eqx.field(static=True)
    constant: np.ndarray  # for the index, its table

    def initial_memory(self):
        return jnp.ones(ARMS), jnp.ones(ARMS), jnp.zeros(ARMS)

    def act(self, memory, percept, key):
        wins, losses, last = memory
        wins, losses = wins + last * percept.reward, losses + last * (1 - percept.reward)
        pulls = wins + losses
        if self.name == "Thompson":
            scores = jax.random.beta(key, wins, losses)
        elif self.name == "index":
            taken = pulls.sum() - 2 * ARMS
            scores = self.constant[tuple(x.astype(int) for x in (taken, wins - 1, losses - 1))]
        else:
            scores = wins / pulls + self.constant * jnp.sqrt(2 * jnp.log(pulls.sum()) / pulls)
        arm = jnp.argmax(scores)
        return arm[None], (wins, losses, jax.nn.one_hot(arm, ARMS)), {}


def index_table(pulls: int, prices: int = 500) -> np.ndarray:
    """[pulls taken, wins, losses]: the most that an arm's pull is worth paying, with the right to
    stop (Bradt, Johnson and Karlin 1956). Following it is close to the best that can be done."""
    price = np.linspace(0, 1, prices + 1, dtype=np.float32)[:, None, None]
    wins, losses = np.indices((pulls + 1, pulls + 1), np.float32)
    chance, table = (wins + 1) / (wins + losses + 2), []
    values = np.zeros((prices + 1, *chance.shape), np.float32)
    for _ in range(pulls):
        after = chance * np.roll(values, -1, axis=1) + (1 - chance) * np.roll(values, -1, axis=2)
        values = np.maximum(chance - price + after, 0)
        table.insert(0, (values > 0).sum(axis=0) / prices)
    return np.array(table)


def totals(name: str, constant: float | np.ndarray, pulls: int, tasks: int, split: str) -> Estimate:
    rule, scores = Rule(name, np.array(constant, np.float32)), []
    with qs.Sampler(qs.tasks("bandit")) as sampler:
        for key in jax.random.split(jax.random.key(0), tasks // BATCH):
            drawn = sampler.draw(BATCH, key, split)
            scores.append(sampler.episodes(rule, drawn, key, slots=1, quota=pulls).reward.sum(-1))
    return Estimate.of(np.concatenate(scores))


def classical_scores(pulls: int, tasks: int) -> dict[str, Estimate]:
    tuned = max(UCB_CONSTANTS, key=lambda c: totals("UCB1", c, pulls, 20_000, "train").mean)
    rules = (("greedy", 0.0), ("Thompson", 0.0), ("UCB1", tuned), ("index", index_table(pulls)))
    return {name: totals(name, constant, pulls, tasks, "test") for name, constant in rules}
