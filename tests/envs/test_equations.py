"""`OdeEnv`, against closed forms and python-control."""

import math
from pathlib import Path

import control
import numpy as np
import pytest
from equation_plants import Spring, Tank
from scipy.integrate import solve_ivp

import quickstudy as qs
from quickstudy.plants.adapters.ode.tracing import traced

PUSHES = np.random.default_rng(0).uniform(-1, 1, 40)


def plant(base=qs.OdeEnv, **attributes):
    usual = {"step_size": 0.5, "inputs": {"u": (-1, 1)}, "reward": lambda self, values: 0.0}
    return type("Plant", (base,), (usual if base is qs.OdeEnv else {}) | attributes)


def response(env, actions=PUSHES, **start):
    first = env.reset(seed=0, options=start)[0]
    return np.array([first, *(env.step([x])[0] for x in actions)])


def test_a_tank_drains_as_torricelli_says_and_stays_empty():
    levels = response(Tank(area=1.5), [0] * 60, level=1.2)[:, 0]
    exact = np.maximum(math.sqrt(1.2) - 0.04 / 1.5 * np.arange(61), 0) ** 2
    np.testing.assert_allclose(levels, exact, atol=1e-5)
    assert levels[-1] == 0 == levels.min()


def test_the_square_root_of_math_may_also_reach_zero_and_the_tank_fills_again():
    env = plant(Tank, derivative=lambda self, t, x, u, p: 0.1 * u - 0.04 * math.sqrt(x[0]))()
    levels = response(env, [0] * 40 + [0.4] * 400, level=1.0)[:, 0]
    assert levels[40] == pytest.approx(0, abs=1e-6) and levels[-1] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("fast", [1.0, 1e3, 1e7], ids=["mild", "stiff", "very stiff"])
def test_two_lags_follow_their_closed_form(fast):
    def derivative(self, t, x, u, p):
        return [fast * (u - x[0]), 0.3 * (x[0] - x[1])]

    found = response(plant(states={"a": 0, "b": 0}, derivative=derivative)(), [1] * 20)[:, 1]
    t = 0.5 * np.arange(21)
    exact = 1 - (fast * np.exp(-0.3 * t) - 0.3 * np.exp(-fast * t)) / (fast - 0.3)
    np.testing.assert_allclose(found, exact, atol=2e-5)


def test_a_traced_derivative_is_the_same_arithmetic():
    def derivative(t, x, u, p):
        mixed = np.array([[1, 2.0], [p["a"], 0]]) @ x - np.exp(-abs(x)) / 3
        return [2 ** mixed[0] * np.tanh(t) - u, 1 / (4 - np.arctan(x.sum())) + x[1] ** 2, 7]

    for t, *x, u, a in np.random.default_rng(0).uniform(-1, 1, (20, 5)):
        wanted = np.hstack(derivative(t, np.array(x), np.array([u]), {"a": a}))
        assert traced(derivative, 2, 1, {"a": a})(t, x, [u]) == pytest.approx(wanted, rel=1e-12)
    for branching in (np.sign, np.isfinite, lambda x: max(x[0], 0), lambda x: x * (x == 0)):
        assert traced(lambda t, x, u, p, f=branching: f(x), 1, 1, {}) is None


def test_a_derivative_may_read_what_changes_between_steps():
    env = plant(states={"a": 0}, load=1.0, derivative=lambda self, t, x, u, p: self.load + 0 * x)()
    response(env, [0])
    env.load = -3.0
    assert env.step([0])[0] == pytest.approx([0.5 - 1.5])


def test_a_relaxation_oscillator_follows_radau():
    def derivative(self, t, x, u, p):
        return [x[1], 30 * (1 - x[0] ** 2) * x[1] - x[0] + math.sin(t)]

    env = plant(states={"a": 2, "b": 0}, derivative=derivative, tolerance=1e-9)()
    given = {"method": "Radau", "rtol": 1e-10, "atol": 1e-12, "t_eval": 0.5 * np.arange(81)}
    exact = solve_ivp(lambda t, x: derivative(None, t, x, 0, {}), (0, 40), [2, 0], **given).y[0]
    np.testing.assert_allclose(response(env, [0] * 80)[:, 0], exact, atol=1e-4)


@pytest.mark.parametrize(
    "system",
    [
        control.tf([2, 1], [3, 2, 1]),
        control.ss([[0, 1], [-4, -0.2]], [[0], [1]], [[1, 0], [0, 2]], 0),
        control.tf([1], [1, 0, 0]),
        control.tf([0.2], [1, -0.9], 0.5),
        control.feedback(control.ss(-1, 1, 1, 0), 2),
    ],
    ids=["tf", "ss", "integrators", "discrete", "feedback"],
)
def test_a_linear_system_is_exact(system):
    sampled = system if system.dt else control.c2d(control.ss(system), 0.5)
    exact = control.forced_response(sampled, U=np.append(PUSHES, 0), squeeze=False).outputs.T
    np.testing.assert_allclose(response(plant(system=system)()), exact, rtol=1e-9, atol=1e-11)


def test_a_nonlinear_system_brings_its_names_parameters_and_loads():
    def update(t, x, u, params):
        return params["gain"] * u[1] + u[0] - x**3

    names = {"inputs": ["load", "u"], "states": ["h"], "outputs": ["twice"]}
    system = control.nlsys(update, lambda t, x, u, p: 2 * x, params={"gain": 1.0}, **names)
    env = plant(system=system)(gain=3.0, load=0.2)
    assert env.named_parameters() == {"load": 0.2, "gain": 3.0, "h": 0.0}
    assert (env.observation_names, env.action_names) == (["twice"], ["u"])
    times, tight = 0.5 * np.arange(11), {"rtol": 1e-10, "atol": 1e-12}
    exact = control.input_output_response(
        system, times, [0.2, 0.5], 0, params={"gain": 3.0}, solve_ivp_kwargs=tight, squeeze=False
    )
    np.testing.assert_allclose(response(env, [0.5] * 10), exact.outputs.T, atol=1e-5)


def test_a_system_may_follow_from_the_parameters_and_be_renamed():
    cls = plant(
        parameters={"tau": 1.0},
        system=lambda self, p: control.tf([1], [p["tau"], 1]),
        outputs=["speed"],
    )
    tasks = qs.tasks(cls, vary={"tau": "uniform(1,5)"}, horizon=5)
    instance = tasks.open({"tau": 4.0})
    instance.reset(0)
    assert instance.step(np.ones(1))[0] == pytest.approx([1 - math.exp(-0.5 / 4)])
    assert instance.env.observation_names == ["speed"]


def test_set_points_are_observed_step_and_are_rewarded():
    env = Spring()
    rows = [(env.reset(seed=3)[0], 0, 0, 0, {}), *(env.step([1.0]) for _ in range(100))]
    (place, wanted), rewards = np.array([x[0] for x in rows]).T, [x[1] for x in rows[1:]]
    np.testing.assert_allclose(rewards, -np.abs(place[1:] - wanted[:-1]) / 2)
    assert 2 <= len(set(wanted)) <= 4 and np.abs(wanted).max() <= 1
    assert env.observation_names == ["place", "place_set_point"] and rows[-1][3] and not rows[-2][3]
    assert set(rows[-1][4]) == {"speed"}, "so that a limit can name it"


def test_noise_and_bias_spare_a_set_point():
    plain, real = (
        qs.tasks(Tank, **x).open({}) for x in ({}, {"sensor_noise": 1, "sensor_bias": 9})
    )
    difference = real.reset(0) - plain.reset(0)
    assert difference[0] > 5 and difference[1] == pytest.approx(0, abs=1e-6)


def test_a_key_beats_start_values_and_can_change_in_mid_episode():
    cls = plant(Tank, start_values=lambda self, rng: {"level": 3.0})
    assert (cls().reset()[0][0], cls(level=0.7).reset()[0][0]) == (3.0, 0.7)
    tasks = qs.tasks(Tank, vary={"area": "uniform(1,2)"}, redraw_every=5)
    assert "model" in tasks.plain.route_of("area")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step_size": None}, "positive `step_size`"),
        ({"states": None}, "needs `states`"),
        ({"states": ["level"]}, "`states` as a dict"),
        ({"inputs": {"pump": (1, 0)}}, "give pump a finite range"),
        ({"set_points": None}, "needs a method reward.*or set-points"),
        ({"set_points": {"levle": (0, 1)}}, "does not measure. Did you mean level"),
        ({"outputs": ["flow"]}, "no state 'flow'"),
        ({"parameters": {"level": 1.0}}, "'level' twice"),
        ({"parameters": {"area": 1.0}}, r"p\['outlet'\], which is not in `parameters`"),
        ({"derivative": lambda self, x, u: 0}, r"derivative\(self, t, x, u, p\)"),
        ({"derivative": lambda self, t, x, u, p: [0, 0]}, "gives 2 numbers.*each of: level"),
        ({"system": control.tf([1], [1, 1])}, "either a method"),
        ({"derivative": None, "system": control.tf([1, 0], [1])}, "no state-space form"),
    ],
)
def test_a_mistake_in_the_class_is_named(changes, message):
    with pytest.raises(qs.InputError, match=message):
        plant(Tank, **changes)().reset()


def test_a_runaway_and_an_exception_are_reported_as_they_are():
    with pytest.raises(FloatingPointError, match="cannot be integrated"):
        response(plant(states={"a": 1}, derivative=lambda self, t, x, u, p: x**2)())
    with pytest.raises(IndexError):
        response(plant(states={"a": 1}, derivative=lambda self, t, x, u, p: x[int(t)])())


MISTAKES = """
import control, gymnasium, numpy as np
from equation_plants import Room, Tank

lag = control.tf([1], [1, 1])

def rate(t, x, u):
    return -x + u

class Cost(Tank):
    def reward(self, values):
        return abs(values["level"] - values["level_set_point"])

class Squared(Tank):
    def reward(self, values):
        return (values["level"] - values["level_set_point"]) ** 2

class Hidden(Room):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    observation_names = ("air",)

    def reset(self, **given):
        self.poles = ((1.0, 2.0), 3.0)  # numbers that make no array
        return super().reset(**given)[0][:1], {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs[:1], *rest
"""


def test_check_catches_the_everyday_mistakes(cli):
    Path("sim.py").write_text(MISTAKES)
    assert "class Plant(qs.OdeEnv)" in (bare := cli("check sim.py:rate").err)
    assert "return rate(t, x, u)" in bare and "system = lag" in cli("check sim.py:lag").err
    mistakes = dict.fromkeys(["Cost", "Squared"], "check its sign") | {"Hidden": "air is to wanted"}
    for name, words in (*mistakes.items(), ("Tank", "")):
        report = cli(f"check sim.py:{name} --json").json
        (tracking,) = [x for x in report["findings"] if x["topic"] == "tracking"]
        assert report["fit"] == tracking["ok"] == (not words) and words in tracking["message"]
