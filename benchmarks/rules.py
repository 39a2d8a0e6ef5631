"""Hand-written rules for the event-driven families, and random play against a trained player."""

import math

import numpy as np

from quickstudy.extras.families.bus_line import HOLDS


def discounted_returns(env, rule, episodes: int, seed: int) -> np.ndarray:
    """`rule` maps one observation to an action."""
    return team_returns(env, lambda seen: {k: rule(x) for k, x in seen.items()}, episodes, seed)


def team_returns(env, act, episodes: int, seed: int) -> np.ndarray:
    """Discounted, for each episode, as the mean of the agents'."""
    totals = np.zeros(episodes)
    for episode in range(episodes):
        observations = env.reset(seed=seed + episode)
        for _ in range(getattr(env, "max_episode_steps", 10**9)):
            observations, payments, terminated, truncated = env.step(act(observations))
            totals[episode] += sum(x * math.exp(-env.discount_rate * t) for t, _, x in payments)
            if terminated or truncated:
                break
    return totals / len(env.possible_agents)


def nearest_fire(polite: bool):
    """Fly to the nearest burning fire and fight it. If `polite`, leave those that others want."""

    def rule(obs: np.ndarray) -> int:
        distance, _, interested, burning, _ = obs[2:-1].reshape(5, 5).T
        wanted = np.flatnonzero((burning > 0) & ~(polite & (interested > 0)))
        if not len(wanted):
            return 4  # the farthest that it sees, from where it will see others
        return 5 if distance[wanted[0]] == 0 else int(wanted[0])

    return rule


def hold_to_headway(target: float):
    """The hold that brings the time since the bus ahead nearest to `target` minutes."""
    return lambda obs: int(np.abs(obs[0] + np.array(HOLDS) - target).argmin())


def against_random(env, controller, games: int, seed: int) -> tuple[float, float, int]:
    """The first player's shares of wins and losses, and its count of illegal moves."""
    rng, results, illegal = np.random.default_rng(seed), [], 0
    for _ in range(games):
        env.reset()
        player = env.possible_agents[0]
        while not any(env.terminations.values()):
            agent, obs = env.agent_selection, env.last()[0]
            legal = np.flatnonzero(obs["action_mask"])
            action = controller.act({agent: obs})[agent] if agent == player else rng.choice(legal)
            illegal += action not in legal
            env.step(action)
        results.append(env.rewards[player])
    return np.mean(np.equal(results, 1)), np.mean(np.equal(results, -1)), illegal


def random_returns(env, episodes: int, seed: int) -> np.ndarray:
    """The team's, in a parallel PettingZoo environment with discrete actions."""
    rng, totals = np.random.default_rng(seed), np.zeros(episodes)
    for episode in range(episodes):
        env.reset(seed=seed + episode)
        while env.agents:
            actions = {agent: rng.integers(env.action_space(agent).n) for agent in env.agents}
            totals[episode] += sum(env.step(actions)[1].values())
    return totals
