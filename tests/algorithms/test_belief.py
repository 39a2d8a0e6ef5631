"""`belief` as a user meets it. Its parts are checked in tests/maths/test_belief_parts.py."""

import dataclasses
import functools
import threading
import warnings
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import onnxruntime
import pytest
from conditioned_plants import Doors, Seeker, Slider, Tagged
from export_cases import Case, spec_of
from gymnasium import spaces
from helpers import REPOSITORY, assert_same, read_metrics, replayed

import quickstudy as qs
from quickstudy.belief import contest, model_route
from quickstudy.belief.estimator import EvidenceMemory
from quickstudy.belief.listed import identifying_columns
from quickstudy.belief.losses import closed_channel_loss
from quickstudy.belief.tuning import TUNING
from quickstudy.core.options import worked_out
from quickstudy.plants.checks.timing import Timing
from quickstudy.runs import forecast
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling.layout import Layout

PLANT = Path(f"{REPOSITORY}/tests/conditioned_plants.py:Slider")
VARY = {"drift": "uniform(-0.3,0.3)", "wiring": "choice(right,wrong)", "paint": "uniform(0,10)"}
FLAGS = " ".join(f"--vary {key}={text}" for key, text in VARY.items())
ROUTES = ("model", "critic")
SMALL = {"hidden_sizes": (32, 32), "batch_size": 64}
TINY = {"hidden_sizes": (4,), "batch_size": 4, "iteration_steps": 80, "updates_per_step": 0.2}
TINY_FLAGS = "--hidden-sizes 4 --batch-size 4 --iteration-steps 80 --workers 0"

pytestmark = pytest.mark.filterwarnings("ignore:.*paint")


def sliders(**arguments):
    return qs.tasks(str(PLANT), vary=VARY, env_args=arguments, hide_reward=True)


@functools.cache
def trained(route):
    return qs.train(qs.Belief(**SMALL, route=route), sliders(), steps=10_000, workers=0)


def driven(controller, plant, steps, seed=0):
    """The places, and whether each step was unfamiliar. No reward is given, and nothing ends."""
    obs, places, flags = plant.reset(seed=seed)[0], [], []
    for _ in range(steps):
        obs = plant.step(controller.act(obs))[0]
        controller.observe(None, False)
        places.append(plant.place)
        flags.append(controller.unfamiliar)
    return np.array(places), flags


@pytest.mark.learns("belief")
@pytest.mark.parametrize("route", ROUTES)
def test_it_learns_and_says_honestly_what_it_has_found(route):
    result = qs.evaluate(trained(route), sliders(), num_tasks=200, episodes=1, workers=0)
    first, second = (stage.returns.mean for stage in result.curve)
    # Doing nothing, which is all that a controller can do without the wiring, scores -9.7.
    assert second > -2.5 and second > first
    drift, wiring, paint = (result.estimates[key] for key in VARY)
    assert drift.error < 0.25 * drift.prior and drift.coverage >= 0.88
    assert wiring.error < 0.03

    controller = trained(route).controller()
    before = controller.estimate()
    driven(controller, Slider(0.2, "wrong"), 20)
    after = controller.estimate()
    assert before["drift"][1] > 0.1 and abs(after["drift"][0] - 0.2) < 3 * after["drift"][1] < 0.15
    assert after["wiring"]["wrong"] > 0.9
    assert after["paint"][1] > 0.85 * paint.prior  # no data can tell it


@pytest.mark.learns("belief")
@pytest.mark.parametrize("route", ROUTES)
def test_it_runs_on_and_notices_a_condition_that_it_was_not_trained_on(route):
    controller = trained(route).controller()
    places, flags = driven(controller, Slider(0.2), 500)
    assert np.abs(places[-100:]).mean() < 0.15 and np.mean(flags) < 0.05
    assert not any(driven(trained(route).controller(), Slider(-0.1), 10)[1])
    assert any(driven(trained(route).controller(), Slider(0.9), 10)[1])


def test_it_finds_a_goal_that_only_the_reward_shows_and_stays_there():
    vary = {"drift": "uniform(-0.1,0.1)", "east": "uniform(-1,1)", "north": "uniform(-1,1)"}
    family = qs.tasks(Seeker, vary=vary)
    agent = qs.train(qs.Belief(**SMALL, route="model"), family, steps=4000, workers=0)
    result = qs.evaluate(agent, family, num_tasks=50, episodes=1, workers=0)
    # The estimator's network alone scores about -11, with errors of 70% of a guess's.
    assert result.curve[1].returns.mean > -6.5
    assert all(each.error < 0.4 * each.prior for each in result.estimates.values())

    controller, plant = agent.controller(), Seeker(0.05, 0.6, -0.4)
    obs, rewards = plant.reset(seed=0)[0], []
    for _ in range(1000):
        obs, reward, *_ = plant.step(controller.act(obs))
        controller.observe(reward, False)
        rewards.append(reward)
    assert np.mean(rewards[-500:]) > -0.3


def test_it_learns_tasks_that_are_no_vectors_with_masked_discrete_actions():
    doors = qs.tasks(Doors)
    agent = qs.train(qs.Belief(**SMALL), doors, steps=2500, workers=0)
    result = qs.evaluate(agent, doors, num_tasks=20, episodes=1, workers=0)
    assert result.curve[1].returns.mean > 9 and result.estimates is None
    with pytest.raises(qs.InputError, match="has no estimate"):
        agent.controller().estimate()


def test_a_channel_that_has_shut_is_opened_and_the_rest_are_left_alone():
    memory = EvidenceMemory(3, 8, 2, key=jax.random.key(0))
    inputs = np.random.default_rng(0).standard_normal((50, 3), np.float32)

    def loss(biases):
        changed = eqx.tree_at(lambda x: x.encoder.biases[-1], memory, biases)
        return closed_channel_loss(jax.vmap(changed.encode)(inputs))

    *others, shut = jax.grad(loss)(np.array([0, 0, 0, -30], np.float32))
    assert shut < -20 and not any(others)


def test_the_critic_takes_over_from_a_model_that_teaches_nothing_and_resuming_is_exact(monkeypatch):
    monkeypatch.setattr(contest, "TUNING", TUNING._replace(challenge_updates=600))
    monkeypatch.setattr(model_route, "TUNING", TUNING._replace(imagined_updates=0))
    family = qs.tasks(str(PLANT), vary={"drift": VARY["drift"]}, hide_reward=True)
    algorithm = qs.Belief(**SMALL, iteration_steps=400, updates_per_step=0.5)
    for name, iterations in (("whole", 14), ("parts", 4)):
        qs.train(algorithm, family, iterations=iterations, workers=0, out=name)
    assert len(qs.load("parts").state.routes) == 2
    qs.resume("parts", family, iterations=14)
    whole, parts = (qs.load(name, checkpoint="last") for name in ("whole", "parts"))
    assert_same(whole.state, parts.state)

    first, *_, last = read_metrics("whole")
    assert (first["uses_critic"], last["uses_critic"]) == (0, 1)
    assert "critic_loss" not in first and "model_loss" in first and "model_loss" not in last
    # Doing nothing scores -9.7.
    assert qs.evaluate(whole, family, num_tasks=20, workers=0).curve[0].returns.mean > -3


@pytest.mark.parametrize(
    ("budget", "seconds", "updates", "steps"),
    [
        (Budget(steps=10**6), 1, 0.2, 2000),  # the machine's speed must not count
        (Budget(steps=50_000), 0, 0.4, 1000),
        (Budget(steps=1000), 0, 0.8, 500),
        (Budget(minutes=5), 1e-5, 0.2, 2000),
        (Budget(minutes=5), 0.02, 1.6, 250),
        (Budget(), 0.02, 1.6, 250),
    ],
)
def test_few_or_slow_steps_get_more_updates(monkeypatch, budget, seconds, updates, steps):
    monkeypatch.setattr(forecast, "_timed", lambda *_: Timing(seconds))

    def resolved(**options):
        found = forecast.paced(qs.Belief(**options), sliders(), budget, Layout())
        found = worked_out(found, sliders().spec)
        return found.updates_per_step, found.iteration_steps

    assert resolved() == (updates, steps)
    assert resolved(updates_per_step=1) == resolved(route="critic") == (1, 400)


def test_the_spaces_decide_whether_there_is_a_model():
    def route(size):
        spec = spec_of(Case("belief", spaces.Box(-1, 1, (size,)), spaces.Box(-1, 1, (1,))))
        state = qs.Belief(**TINY, buffer_size=1).init(spec, jax.random.key(0))
        return state.routes

    assert (route(64), route(65)) == (("model",), ("critic",))
    with pytest.raises(qs.InputError, match="needs continuous actions"):
        qs.train(qs.Belief(route="model"), qs.tasks(Doors), steps=100)


@pytest.mark.parametrize("route", ROUTES)
def test_units_do_not_matter(route):
    """Powers of two, so that nothing is rounded differently."""
    plain, raw = (
        qs.train(qs.Belief(**TINY, route=route), sliders(**units), iterations=3, workers=0).state
        for units in ({}, {"unit": 2.0**17, "pay": 2.0**-14})
    )
    assert_same(plain.actor(route).policy, raw.actor(route).policy, atol=1e-5)
    assert_same(plain.estimation.average, raw.estimation.average, atol=1e-5)


def test_it_acts_on_the_scales_that_it_learned_with():
    two, three = (
        qs.train(qs.Belief(**TINY), sliders(), iterations=n, workers=0).state for n in (2, 3)
    )
    assert_same(three.features, two.next_features)
    assert three.next_features.rewards.rows == three.features.rewards.rows + 80


def test_resuming_is_exact():
    for name, iterations in (("whole", 4), ("parts", 2)):
        qs.train(qs.Belief(**TINY), sliders(), iterations=iterations, workers=0, out=name)
    qs.resume("parts", sliders(), iterations=4)
    assert_same(*(qs.load(name, checkpoint="last").state for name in ("whole", "parts")))
    assert sum(line["updates"] for line in read_metrics("parts")) == 5 * 80 * 0.2


class Reporting(Slider):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"applied": action, "task": 7.0, "unwanted": 0.0}


def test_replay_keeps_the_applied_action_and_the_info_fields_of_the_plan():
    replays = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Limited(qs.Belief):
        def plan(self, spec):
            return super().plan(spec)._replace(info=("applied", "task"))

        def iterate(self, state, collect, key):
            state, metrics = super().iterate(state, collect, key)
            readers = (state.features, state.estimation.average, state.units, 0.9)
            replays.append(replayed(state.replay, 400, np.random.default_rng(0), *readers))
            return state, metrics

    family = qs.tasks(Reporting, vary=VARY)
    limited = qs.train(Limited(**TINY), family, iterations=2, workers=0, out="run")
    qs.resume("run", family, iterations=3, algorithm=Limited)
    steps, rows = replays[-1]
    assert rows == 400 and steps.info.keys() == {"applied", "task"}
    # In the warm-up, random actions are applied in place of the policy's.
    np.testing.assert_array_equal(steps.transition.action, steps.info["applied"])
    assert (steps.info["task"] == 7).all() and np.abs(steps.task).max() < 2
    plain = qs.train(qs.Belief(**TINY), family, iterations=2, workers=0)
    assert_same(limited.state.modelling, plain.state.modelling)


def test_adapting_gives_the_memory_that_acting_does():
    agent = qs.train(qs.Belief(**TINY), sliders(), iterations=3, workers=0)
    controller, plant = agent.controller(), Slider(0.2)
    observations, actions = [plant.reset(seed=0)[0]], []
    for step in range(10):
        actions.append(controller.act(observations[-1]))
        observations.append(plant.step(actions[-1])[0])
        controller.observe(None, step == 9)
    episode = qs.Episode({"place": np.array([x["place"] for x in observations])}, np.array(actions))
    adapted, start = agent.adapt([episode]).controller(), plant.reset()[0]
    action = adapted.act(start)
    np.testing.assert_allclose(action, controller.act(start), atol=1e-6)
    assert np.abs(action - agent.controller().act(start)) > 1e-5


def test_a_failure_while_sampling_ends_the_learning(monkeypatch):
    threads, collect, calls = threading.active_count(), qs.Sampler._collect, []

    def failing(sampler, request):
        calls.append(request)
        if len(calls) == 3:  # after the warm-up
            raise qs.RunError("the simulator broke")
        return collect(sampler, request)

    monkeypatch.setattr(qs.Sampler, "_collect", failing)
    with pytest.raises(qs.RunError, match="broke"):
        qs.train(qs.Belief(**TINY | {"updates_per_step": 1000}), sliders(), iterations=1, workers=0)
    assert threading.active_count() == threads


def test_the_commands_show_the_estimate_and_the_file_acts_the_same(cli):
    result = cli("train belief", PLANT, FLAGS, TINY_FLAGS, "--hide-reward --iterations 3 --out run")
    assert result.status == 0 and "estimate of" in result.out
    adapted = cli("adapt run --task drift=0.2 wiring=wrong --out adapted").out
    assert "It estimates drift at" in adapted and "wrong (" in adapted

    assert cli("export run run.onnx").status == 0
    session, controller = onnxruntime.InferenceSession("run.onnx"), qs.load("run").controller()
    shapes = {each.name: each.shape for each in session.get_inputs()}
    assert "reward" not in shapes
    plant, memory = Slider(0.2), np.zeros(shapes["memory"], np.float32)
    obs = plant.reset(seed=0)[0]
    for step in range(12):
        given = {"observation.place": obs["place"], "first": np.array(step % 5 == 0)}
        action, memory, *_ = session.run(None, given | {"memory": memory})
        np.testing.assert_allclose(action, controller.act(obs), atol=1e-5)
        obs = plant.step(action)[0]
        controller.observe(None, step % 5 == 4)


def test_compare_uses_its_own_controls(cli):
    options = (f"--set belief.{key}={np.max(value)}" for key, value in TINY.items())
    sizes = "--steps 1 --seeds 1 --tasks 2 --episodes 1 --workers 0 --out both --json"
    methods = cli("compare belief", PLANT, FLAGS, *options, sizes).json["methods"]
    assert [(x["name"], x["role"], len(x["curve"])) for x in methods] == [
        ("belief", "method", 2),
        ("blind", "non-adapting", 1),
        ("oracle", "oracle", 1),
        ("random", "random", 1),
    ]
    blind, oracle = (qs.load(f"both/{name}/seed-0") for name in ("blind", "oracle"))
    assert blind.algorithm == qs.Belief(**TINY, knows="nothing")
    assert blind.algorithm.actor(blind.state).initial_memory() is None
    plain = qs.tasks(str(PLANT), vary=VARY)
    assert qs.evaluate(oracle, plain, num_tasks=2, episodes=1, workers=0).task_revealed
    with pytest.raises(qs.InputError, match="estimates nothing"):
        blind.controller().estimate()


@pytest.mark.parametrize("algorithm", [qs.Belief(**TINY), qs.RL2(meta_batch_size=4)])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_hidden_reward_never_reaches_the_actor(algorithm, hidden):
    def family(pay):
        return qs.tasks(str(PLANT), vary=VARY, env_args={"pay": pay}, hide_reward=hidden)

    agent = qs.train(algorithm, family(1), iterations=3, workers=0)
    usual, other = (
        qs.evaluate(agent, family(pay), num_tasks=4, episodes=1, workers=0).curve[1].returns.mean
        / pay
        for pay in (1, -4)
    )
    assert (usual == other) == hidden
    if not hidden:
        with pytest.raises(qs.InputError, match="needs the reward"):
            agent.controller().observe(None, False)


def test_a_method_that_adapts_by_the_reward_is_refused(cli):
    result = cli("train maml", PLANT, FLAGS, "--hide-reward")
    assert result.status == 2 and "Use belief or rl2" in result.err


def test_a_name_is_what_the_task_alone_decides():
    rng = np.random.default_rng(0)
    tasks = rng.normal(size=(30, 2))[rng.integers(30, size=100)]
    acted, rare = rng.normal(size=100), rng.random(100) < 0.1
    columns = {
        "settles in its own way": 0.02 + 1e-6 * np.sin(99 * tasks[:, 0]),
        "is now and then pushed": tasks[:, 1] + rare * acted,
        "follows the actions too": tasks[:, 1] + 0.3 * acted,
        "has two cases": np.sign(tasks[:, 0]),
        "is constant": np.ones(100),
    }
    obs = np.column_stack(list(columns.values()))
    assert identifying_columns(obs, tasks).tolist() == [True, True, False, False, False]
    assert not identifying_columns(obs, rng.normal(size=(100, 2))).any()


def test_an_observation_that_names_a_listed_task_is_pointed_out_and_can_be_ignored():
    drifts, paints = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 30))
    Path("units.csv").write_text("drift,paint\n" + "\n".join(map("{},{}".format, drifts, paints)))
    listed = qs.tasks(Tagged, conditions="units.csv")
    drawn = qs.tasks(Tagged, vary=dict.fromkeys(("drift", "paint"), "uniform(-0.3,0.3)"))

    def trained_on(tasks, **options):
        algorithm = qs.Belief(
            **TINY | {"iteration_steps": 800, "updates_per_step": 0.01}, route="critic", **options
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            agent = qs.train(algorithm, tasks, iterations=1, workers=0)
        return agent, [str(x.message) for x in caught if "by heart" in str(x.message)]

    def actions(agent, paint):
        controller, places = agent.controller(), (0.5, 0.2, -0.1)
        return np.array([controller.act(np.array([x, paint * x], np.float32)) for x in places])

    shown, (warning,) = trained_on(listed)
    assert warning.endswith("--ignored-observations 1.") and not trained_on(drawn)[1]
    hidden, none = trained_on(listed, ignored_observations=(1,))
    assert not none and (actions(hidden, -0.2) == actions(hidden, 0.2)).all()
    assert (actions(shown, -0.2) != actions(shown, 0.2)).any()
    with pytest.raises(qs.InputError, match="from 0 to 1"):
        trained_on(listed, ignored_observations=(2,))
