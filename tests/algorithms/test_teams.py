import math
import re
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_same, differ, key, read_metrics
from team_simulators import Echo, Lives, OneJob, Relay, Reserve, Shifts, Shop, Timed, Wages

import quickstudy as qs
from quickstudy.extras.families.bus_line import BusLine
from quickstudy.extras.families.wildfire import Wildfire
from quickstudy.extras.teams.controller import TeamActor
from quickstudy.extras.teams.method import in_lockstep, unfolded
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.distributions import log_prob_by_row
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import distributions

TIC_TAC_TOE, SPREAD = "pettingzoo.classic.tictactoe_v3:env", "mpe2.simple_spread_v4:parallel_env"
TEAMS = Path(__file__).parents[1] / "team_simulators.py"
SIZES = {"num_envs": 8, "rollout_steps": 16, "hidden_sizes": (8,)}
PPO = qs.PPO(learning_rate=0.01, **SIZES)


class Counter(eqx.Module):
    """Takes the first of the leading `choices` flags that is set, and counts its own decisions."""

    choices: int = 1

    def initial_memory(self):
        return jnp.int32(0)

    def act(self, memory, percept, key):
        return jnp.argmax(percept.obs[: self.choices])[None], memory + 1, {"count": memory}


def decisions(tasks, actor, chunks=None):
    """Each seat's closed decisions: in one episode, or over collections of these lengths."""
    team = tasks.spec.team
    actor, seats = TeamActor((actor,), team), slice(0, len(team.seats))
    with qs.Sampler(tasks, workers=0) as sampler:
        if chunks is None:
            joints = [sampler.episodes(actor, [{}], key(), slots=1)]
        else:
            joints = [sampler.rows(actor, [{}], key(), slots=1, rows=rows) for rows in chunks]
    parts = [as_rows(unfolded(team, each, 0, seats)) for each in joints]
    for part in parts:  # a recurrent learner starts from the memory before its first decision
        assert (part.memory == part.extras["count"][:, 0])[part.valid[:, 0]].all()
    whole = jax.tree.map(
        lambda *x: np.concatenate(x, axis=1), *(x._replace(memory=None) for x in parts)
    )
    return [jax.tree.map(lambda x, n=n: x[n][whole.valid[n]], whole) for n in range(seats.stop)]


def test_a_move_earns_what_is_paid_until_its_players_next():
    """By always taking the first free square, X wins on the diagonal 2, 4, 6."""
    x, o = decisions(qs.tasks(TIC_TAC_TOE, horizon=9), Counter(9))
    assert (x.action[:, 0].tolist(), o.action[:, 0].tolist()) == ([0, 2, 4, 6], [1, 3, 5])
    assert (x.reward.tolist(), o.reward.tolist()) == ([0, 0, 0, 1], [0, 0, -1])
    for player in (x, o):
        assert player.terminated.tolist() == [False] * (len(player.reward) - 1) + [True]
        np.testing.assert_array_equal(player.extras["count"], np.arange(len(player.reward)))
        np.testing.assert_array_equal(player.final_obs[:-1], player.obs[1:])


@pytest.mark.parametrize(
    ("env", "horizon", "choices"),
    [(TIC_TAC_TOE, 9, 9), (TIC_TAC_TOE, 4, 9), (Shop, 9, 1), (Shifts, 5, 1)],
)
def test_short_collections_lose_no_decision(env, horizon, choices):
    tasks = qs.tasks(env, horizon=horizon)
    whole, cut = (decisions(tasks, Counter(choices), x) for x in ([18], [1, 3, 3, 1, 1, 3, 3, 3]))
    assert_same(cut, whole)
    assert all(seat.first.sum() > 1 for seat in whole)


def test_agents_join_and_leave():
    early, late = decisions(qs.tasks(Shifts), Counter())
    assert (early.obs[:, 0].tolist(), late.obs[:, 0].tolist()) == ([0, 1, 2], [2, 3, 4])
    assert (early.reward.tolist(), late.reward.tolist()) == ([1, 2, 3], [30, 40, 50])
    assert early.terminated[-1] and late.truncated[-1] and not late.terminated.any()
    assert late.first.tolist() == [True, False, False] and late.final_obs[-1, 0] == 5
    (team,) = decisions(qs.tasks(Shifts, multi_agent="centralized"), TwoParts())
    assert team.reward.tolist() == [1, 2, 33, 40, 50] and team.truncated[-1]
    assert team.obs[0].tolist() == [0, 0, 1, 0, 1, 1, 1, 0]  # observations, presence and masks


class TwoParts(Counter):
    def act(self, memory, percept, key):
        return jnp.zeros(2, jnp.int32), memory + 1, {"count": memory}


def test_an_agent_that_was_cut_off_is_absent_and_does_not_decide_how_the_episode_ends():
    (team,) = decisions(qs.tasks(Relay, multi_agent="centralized", discount_rate=0.5), TwoParts())
    assert team.obs[:, 6:8].tolist() == [[1, 1], [0, 1], [0, 1]]  # who is present
    assert team.terminated[-1] and not team.truncated.any()
    np.testing.assert_allclose(team.info["discount"], np.exp([-1, -1, -1]), 1e-6)


def test_a_player_that_comes_back_begins_an_episode_of_its_own():
    (cat,) = decisions(qs.tasks(Lives), Counter())
    assert cat.first.tolist() == cat.terminated.tolist() == [True, True]
    assert cat.reward.tolist() == [1, 1]


def test_an_idle_learner_is_left_out_of_the_metrics():
    tasks = qs.tasks(Reserve, multi_agent="concurrent")
    qs.train(PPO, tasks, iterations=1, workers=0, out="run")
    assert read_metrics("run")[-1]["entropy"] == pytest.approx(math.log(2), abs=0.1)


def test_masks_that_begin_after_reset_are_not_ignored():
    with pytest.raises(qs.InputError, match="no agent's had one after reset"):
        decisions(qs.tasks(Relay, env_args={"masks_at_reset": False}), Counter())


def test_a_timed_episode_may_end_where_no_action_is_allowed():
    class UsedUp(Timed):
        observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(2))

        def reset(self, *, seed=None, options=None):
            return {"action_mask": [1, 1]}, {}

        def step(self, action):
            return {"action_mask": [0, 0]}, 1.0, True, False, {"dt": 1}

    assert decisions(qs.tasks(UsedUp, discount_rate=0.1), Counter())[0].terminated.all()


def test_a_simpy_decision_earns_nothing_from_before_it_and_private_names_are_the_models():
    class Advance(OneJob):
        def start(self, env):
            self._env, self._waiting = env, ["a job"]
            env.process(self._run())

        def _run(self):
            self.pay(100)
            yield self.decide([0])
            self.pay(1)

    tasks = qs.tasks(Advance, discount_rate=0.1)
    assert decisions(tasks, Counter())[0].reward.tolist() == [1]
    instance = tasks.open({})
    instance.reset(0)
    assert instance.step(np.zeros(1))[1] == 101


def test_a_simpy_decision_may_be_interrupted_but_not_forgotten():
    class Interrupted(OneJob):
        def start(self, env):
            env.process(self.boss(env.process(self.job(env))))

        def boss(self, job):
            yield job.env.timeout(0)
            job.interrupt()

        def job(self, env):
            with pytest.raises(Exception, match="Interrupt"):
                yield self.decide([0])
            yield env.timeout(1)
            yield self.decide([1])

    class Forgetful(OneJob):
        def job(self, env):
            yield env.timeout(2 if self.decide([0]) else 1)

    assert Interrupted().reset() == {None: [1]}
    with pytest.raises(qs.InputError, match=r"yield self\.decide"):
        Forgetful().reset()
    with pytest.raises(qs.InputError, match="discount_rate"):
        qs.tasks(type("Backwards", (OneJob,), {"discount_rate": -1}))


def test_rewards_are_discounted_back_to_their_decision():
    fast, slow = decisions(qs.tasks(Shop), Counter())
    for seat, starts in ((fast, [0, 2, 4, 6]), (slow, [0, 3, 6])):
        spans = np.diff([*starts, 7])
        paid = [np.exp(-0.1 * (np.arange(span) + 0.5)).sum() for span in spans]
        assert seat.obs[:, 0].tolist() == starts and seat.final_obs[-1, 0] <= 7
        np.testing.assert_allclose(
            [seat.reward, seat.info["discount"]], [paid, np.exp(-0.1 * spans)], 1e-6
        )
        assert seat.truncated[-1] and not seat.terminated.any()
    # At times 0 and 6 both decide, and neither has seen the other act.
    assert fast.obs[[0, -1], 1].tolist() == slow.obs[[0, -1], 1].tolist() == [0, 5]


def test_simpy_starts_afresh_in_a_stable_order_and_ends_when_its_queue_does():
    shop = Shop()
    for _ in range(2):
        shop.step(dict.fromkeys(shop.reset(seed=0), 0))
        assert shop.taken == ["fast", "slow"] and shop.now == 2
    job = OneJob()
    assert job.reset() == {None: [1]} and job.step({None: 1}) == ({}, [(5, None, 1)], True, False)


@pytest.mark.parametrize(
    ("durations", "expected"), [((1, 10, 3), 2.2138), ((1, 1, 1), 2.71), ((0, 0, 5), 3)]
)
def test_steps_are_discounted_by_elapsed_time(durations, expected):
    tasks = qs.tasks(Timed, env_args={"durations": durations}, discount_rate=-math.log(0.9))
    (seat,) = decisions(tasks, Counter())
    algorithm = qs.PPO(gae_lambda=1, gamma=0.5, num_envs=1, hidden_sizes=(8,))
    rollout = jax.tree.map(lambda x: x[None], seat._replace(extras={"log_prob": 0 * seat.reward}))
    state = algorithm.init(qs.tasks(Timed).spec, key())
    returns = on_policy.batch_of(algorithm, state, rollout)[0].learner.returns
    later = 1 + 0.9 ** durations[1]
    assert returns.mean[0] == pytest.approx((expected + later + 1) / 3, abs=1e-4)
    if durations == (1, 1, 1):  # ordinary GAE, at any λ
        timed, plain = qs.PPO(gamma=0.1, gae_lambda=0.7), qs.PPO(gamma=0.9, gae_lambda=0.7)
        expected_batch = on_policy.batch_of(plain, state, rollout._replace(info={}))[1]
        assert_same(on_policy.batch_of(timed, state, rollout)[1], expected_batch, atol=1e-5)


def test_discounting_by_time_changes_what_is_learned():
    tasks = qs.tasks(Wages, discount_rate=0.1)
    agent = qs.train(PPO, tasks, iterations=10)
    (stage,) = qs.evaluate(agent, tasks, deterministic=True, episodes=8).curve
    assert agent.controller(deterministic=True).act([0]) == 0 and stage.agents is None
    assert stage.discounted_return.mean == pytest.approx(np.exp(-0.1 * np.arange(8)).sum())


@pytest.mark.parametrize("env", [TIC_TAC_TOE, Echo], ids=["in the observation", "in info"])
def test_the_learner_sees_the_masks_and_memories_that_the_actor_did(env):
    tasks, algorithm = qs.tasks(env, horizon=9), qs.PPO(recurrent=True, memory_size=4, num_envs=2)
    team = tasks.spec.team
    state = algorithm.init(qs.Spec(team.seats[0].observation, team.seats[0].action, 9), key())
    policy, rng = state.learner.policy, np.random.default_rng(0)
    noisy = jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype("f4"), policy.parameters)
    normalizer = state.normalizer._replace(rows=np.float32(1))
    state = state._replace(
        learner=state.learner._replace(policy=policy._replace(parameters=noisy)),
        normalizer=normalizer,
    )
    with qs.Sampler(tasks, workers=0) as sampler:
        for number in range(2):
            joint = sampler.rows(
                TeamActor((algorithm.actor(state),), team), [{}], key(number), slots=1, rows=11
            )
    batch = on_policy.batch_of(algorithm, state, as_rows(unfolded(team, joint, 0, slice(0, 2))))[1]
    rows, current = batch.rows(), distributions(noisy, batch)
    valid, masks = np.asarray(rows.valid), as_rows(batch.inputs.mask)
    np.testing.assert_allclose(
        log_prob_by_row(current, rows.action)[valid], rows.log_prob[valid], atol=1e-5
    )
    np.testing.assert_array_equal(np.exp(current.log_probs[valid, 0]) > 0, masks[valid] > 0)
    assert not masks[valid].all()


@pytest.mark.parametrize(
    ("algorithm", "mode", "arguments"),
    [
        (PPO, "decentralized", {}),
        (qs.TRPO(max_kl=0.05, **SIZES), "centralized", {}),
        (qs.A2C(learning_rate=0.02, updates=4, **SIZES), None, {"uneven": True}),
    ],
    ids=["ppo shared", "trpo centralized", "a2c concurrent"],
)
def test_each_mode_learns_and_gives_a_controller(algorithm, mode, arguments):
    tasks = qs.tasks(Echo, env_args=arguments, multi_agent=mode)
    qs.train(algorithm, tasks, iterations=20, out="run")
    agent, last = qs.load("run"), read_metrics("run")[-1]
    assert last["agent_steps"] == 2 * last["env_steps"] and last["return"] > 6
    assert last["return"] == pytest.approx(last["return/ann"] + last["return/bob"])
    assert len(agent.state.learners) == (1 if mode else 2)

    env, controller = Echo(**arguments), agent.controller(deterministic=True)
    observations, infos = env.reset(seed=1)
    masks = {name: info["action_mask"] for name, info in infos.items()}
    if "uneven" in arguments:
        del masks["bob"]
    while env.agents:
        observations, rewards, _, over, _ = env.step(controller.act(observations, masks))
        controller.observe(rewards, over)
        assert rewards == {"ann": 1, "bob": 1}
    assert controller.act({"ann": [1]}, {"ann": [1, 0, 0], "bob": [0, 0, 0]}) == {"ann": 0}
    with pytest.raises(qs.InputError, match=r"no agent 'anne'\. Did you mean ann"):
        controller.act({"anne": [1]})


@pytest.mark.parametrize(
    "algorithm",
    [
        qs.RL2(meta_batch_size=16, memory_size=8, hidden_sizes=(8,), learning_rate=0.02, gamma=0.5),
        qs.MAML(**SMALL | {"fast_batch_size": 10}, inner_lr=3, gamma=0),
    ],
    ids=["rl2", "maml"],
)
def test_a_team_adapts(algorithm):
    tasks = qs.tasks(Echo, env_args={"free": True}, vary={"flip": qs.choice(0, 1)})
    agent = qs.train(algorithm, tasks, iterations=40 if isinstance(algorithm, qs.RL2) else 3)
    result = qs.evaluate(agent, tasks, num_tasks=16)
    assert result.gain.low > 0 and result.curve[1].agents["bob"].low > 2.2
    agent.adapt(Echo(flip=1, free=True)).save("adapted")
    adapted = qs.load("adapted")
    actions = adapted.controller(deterministic=True).act({"ann": [0], "bob": [1]})
    assert actions == {"ann": 1, "bob": 0} and differ(adapted.state, agent.state)


def test_a_failure_in_one_learner_stops_them_all():
    def failing(ask):
        raise KeyError(ask(1))

    with pytest.raises(KeyError, match="3"):
        in_lockstep([lambda ask: [ask(2), ask(2)], failing], lambda asked: [sum(asked)] * 2)


def test_real_pettingzoo_in_workers_matches_a_plain_loop():
    from mpe2 import simple_spread_v4

    tasks = qs.tasks(SPREAD, reset_seed=3)
    with qs.Sampler(tasks, workers=2) as sampler:
        rollout = sampler.episodes(qs.RandomActor(tasks.spec), [{}], key(), slots=2)
    env = simple_spread_v4.parallel_env()
    observations, _ = env.reset(seed=3)
    for obs, action, reward in zip(
        rollout.obs[0, 1], rollout.action[0, 1], rollout.reward[0, 1], strict=True
    ):
        np.testing.assert_array_equal(obs[:54], np.concatenate([*observations.values()]))
        observations, rewards, *_ = env.step(dict(zip(env.agents, action.astype(int), strict=True)))
        assert reward == pytest.approx(sum(rewards.values()))
    assert not env.agents and rollout.truncated[0, 1, -1]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("sac {}:Echo", 2, "single agent.*Use one of maml, .*rl2, ppo, trpo, a2c"),
        ("rl2 {}:Echo --vary flip=choice(0,1) --multi-agent concurrent", 2, "all agents share"),
        (
            "ppo {}:Echo --env-arg uneven=true --multi-agent decentralized",
            2,
            "differ in their spaces",
        ),
        ("ppo {}:Echo --env-arg uneven=true --multi-agent centralized", 2, "have both"),
        (f"ppo {TIC_TAC_TOE} --multi-agent centralized", 2, "act together"),
        ("ppo {}:Echo --env-arg stuck=true --workers 0", 1, "ann is to act.*allows no action"),
        ("ppo CartPole-v1 --multi-agent concurrent", 2, "has one agent"),
        ("ppo CartPole-v1 --discount-rate 0.1 --workers 0", 2, r'info\["dt"\]'),
        ("dqn {}:Timed --discount-rate 0.1", 2, "elapsed time"),
        ("ppo {}:OneJob", 2, "Give --discount-rate"),
        ("ppo wildfire --gamma 0.9", 2, "takes no --gamma"),
        ("ppo mpe2.simple_spread_v1:parallel_env", 2, "Did you mean mpe2.simple_spread_v"),
    ],
)
def test_refusals(cli, arguments, status, message):
    result = cli("train", *(Path(word.replace("{}", str(TEAMS))) for word in arguments.split()))
    assert result.status == status and re.search(message, result.err), result.err


def test_wildfire_pays_all_for_a_fire_and_charges_for_crowding():
    def play(rule, **arguments):
        env, payments, done = Wildfire(**arguments), [], False
        observations = env.reset(seed=0)
        env.places[:] = [1j, 1j - 0.3, 5]
        observations = dict.fromkeys(observations)
        while not done:
            actions = {name: rule(env, env.possible_agents.index(name)) for name in observations}
            observations, paid, *endings = env.step(actions)
            payments, done = payments + paid, any(endings)
        return payments

    def first_fights(env, aircraft):
        return 5 if aircraft or env.now else 0

    paid = play(first_fights)
    assert [x[1:] for x in paid] == [(name, 1) for name in Wildfire.possible_agents]
    assert (
        paid[0][0] == pytest.approx(0.01 / 0.015 + 3)
        and play(first_fights, time_step=10)[0][0] == 20
    )

    def two_fight(env, aircraft):
        env.places[1] = env.places[0]
        return 5 if aircraft == 2 or env.now else 0

    paid = play(two_fight)
    assert [x[2] for x in paid] == [-20, -20, 1, 1, 1]
    assert paid[-1][0] == pytest.approx(0.01 / 0.015 + 1.5)


def test_buses_bunch_unless_they_are_held():
    def late_headways(hold):
        env, seen, done = BusLine(), [], False
        observations = env.reset(seed=0)
        while not done:
            seen += [obs[0] for obs in observations.values()]
            observations, _, _, done = env.step({k: hold(x[0]) for k, x in observations.items()})
        return np.std(seen[-100:])

    assert late_headways(lambda headway: 0) > 5 * late_headways(lambda x: 3 * int(x < 8.5))
