"""`fit` finds what was planted, and nothing else."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from equation_plants import CASES, Case, Room, Spring, Tank, logged, saved
from scipy import signal

import quickstudy as qs
from quickstudy.plants.distributions import parse_distribution

TANK, TRUTH = CASES["tank"], {"area": 1.3, "outlet": 0.045}
COMMAND = (
    "fit equation_plants:Tank log.csv --vary area=loguniform(0.2,8) --vary outlet=scale(0.4,3)"
)


def fitted(case, columns, tasks=None, **options):
    return qs.fit(tasks or case.tasks(), saved(columns), workers=0, **options)


def values(keys):
    return {name: key.value for name, key in keys.items()}


@pytest.mark.parametrize("name", CASES)
def test_it_recovers_the_keys_and_names_nothing(name):
    case, truth = CASES[name], CASES[name].truth(1)
    found = fitted(case, logged(case, truth, seed=1))
    assert values(found.keys) == pytest.approx(truth, rel=0.03)
    assert all(x.identifiable and x.low < x.value < x.high for x in found.keys.values())
    assert found.explains and not found.missing
    assert list(found.logs[0].noise.values()) == pytest.approx(
        [case.noise] * len(case.columns), 0.2
    )
    assert any("unstable" in x for x in found.notes) == (name == "upright")


@pytest.mark.parametrize(
    ("flaws", "names"),
    [
        ({"lag": 2.5}, ["action_lag"]),
        ({"delay": 7}, ["action_delay"]),
        ({"lag": 3.0, "bias": 0.2}, ["action_lag", "sensor_bias"]),
    ],
    ids=["lag", "delay", "lag and bias"],
)
def test_it_names_what_is_missing_and_the_ranges_have_it(flaws, names):
    found = fitted(TANK, logged(TANK, TRUTH, rows=300, **flaws), out="fit")
    assert values(found.missing) == pytest.approx(
        dict(zip(names, flaws.values(), strict=True)), 0.15
    )
    assert not found.explains and found.missing[names[0]].rmse["level"] < 1.2 * TANK.noise
    assert values(found.logs[0].keys_with_missing) == pytest.approx(TRUTH, rel=0.03)
    ranges = tomllib.loads(Path("fit/ranges.toml").read_text())
    for key, truth in TRUTH.items():
        low, high = parse_distribution(ranges["vary"][key]).arguments
        assert low < 0.95 * truth and 1.05 * truth < high < 3 * low
    drawn = qs.tasks(Tank, **ranges).sample(np.random.default_rng(0), 1, "train")[0]
    for name, planted in zip(names, flaws.values(), strict=True):
        assert np.ravel(drawn.get(name, ranges[name]))[0] == pytest.approx(planted, rel=0.4)


def test_a_delay_that_is_given_is_played_and_passed_on():
    found = fitted(TANK, logged(TANK, TRUTH, rows=200, delay=4), TANK.tasks(action_delay=4))
    assert found.explains and not found.missing and found.ranges["action_delay"] == 4


def test_other_equations_do_not_explain_the_log():
    columns = logged(CASES["spring"], CASES["spring"].truth(0), rows=200)
    log = {"time": 20 * columns["time"], "pump": columns["force"] / 10 + 0.5}
    assert not fitted(TANK, log | {"level": columns["place"] + 3}).explains


class Lumped(qs.OdeEnv):
    """Only the product of `one` and `other` shows, and `idle` does nothing."""

    step_size, parameters = 1.0, {"one": 1.0, "other": 1.0, "rate": 0.1, "idle": 1.0}
    states, inputs, set_points = {"x": (0, 1)}, {"u": (0, 1)}, {"x": (0, 1)}

    def derivative(self, t, x, u, p):
        return p["rate"] * (p["one"] * p["other"] * u - x)


def test_it_says_which_keys_the_log_cannot_tell_or_that_lie_at_a_bound():
    bounds = dict.fromkeys(("one", "other", "idle"), (0.3, 3)) | {"rate": (0.01, 1)}
    case = Case(Lumped, bounds, ("x",), 0.005)
    columns = logged(case, {"one": 1.5}, rows=200)
    keys = fitted(case, columns).keys
    assert [name for name, x in keys.items() if x.identifiable] == ["rate"]
    assert keys["one"].value * keys["other"].value == pytest.approx(1.5, rel=0.01)
    assert (keys["one"].low, keys["one"].high) == pytest.approx((0.3, 3))
    (held,) = fitted(case._replace(bounds={"one": (0.3, 1.2)}), columns).keys.values()
    assert held.at_bound and held.value == pytest.approx(1.2, rel=0.01)


def test_an_interval_is_that_of_linear_theory_with_correlated_errors():
    case = Case(Lumped, {"one": (0.3, 3)}, ("x",), 0.02)
    columns = logged(case, {"x": 0.0}, rows=1500, memory=0.8)
    key = fitted(case, columns, case.tasks(env_args={"x": 0.0})).keys["one"]
    slope = signal.lfilter([0, 1 - np.exp(-0.1)], [1, -np.exp(-0.1)], columns["u"])
    errors = 0.02**2 * 0.8 ** np.abs(np.subtract.outer(*[np.arange(1500)] * 2))
    half = 1.96 * np.sqrt(slope @ errors @ slope) / (slope @ slope)
    assert (key.high - key.low) / 2 == pytest.approx(half, rel=0.25)
    assert half > 2.5 * 1.96 * 0.02 / np.linalg.norm(slope), "or white noise would pass too"


def test_outliers_gaps_and_uneven_rows_hardly_matter():
    columns, rng = (
        logged(CASES["spring"], truth := CASES["spring"].truth(2)),
        np.random.default_rng(0),
    )
    columns["place"][[20, 90, 300]] += (4, -9999, 3)
    is_change = np.diff(columns["force"], prepend=9) != 0
    is_kept = (is_change | (rng.random(400) < 0.6)) & (np.abs(np.arange(400) - 200) > 30)
    is_kept[[20, 90, 300]] = True
    found = fitted(CASES["spring"], {name: x[is_kept] for name, x in columns.items()})
    assert values(found.keys) == pytest.approx(truth, rel=0.04) and not found.missing
    assert found.logs[0].skipped_rows == 1 and any("1 gap" in x for x in found.notes)


def test_a_simulator_with_no_state_to_set_says_so():
    class Sealed(Room):
        def reset(self, *, seed=None, options=None):
            inner = Room(self.heating, self.leak)
            self.step = lambda action: inner.step(action)
            return inner.reset(seed=0)

    case = CASES["room"]._replace(env=Sealed)
    found = fitted(case, logged(case, truth := case.truth(0), rows=200))
    assert values(found.keys) == pytest.approx(truth, rel=0.03)
    assert any("starting state is not fitted" in x for x in found.notes)


def test_the_command_covers_two_logs_and_its_workers_change_nothing(cli):
    saved(logged(TANK, TRUTH, rows=150))
    other = logged(TANK, TRUTH | {"outlet": 0.06}, seed=1, rows=150)
    saved(other, "<b>.csv")
    result = cli(COMMAND.replace("log.csv", "log.csv <b>.csv"), "--out fit --json --workers 0").json
    assert [x["keys"]["outlet"]["value"] for x in result["logs"]] == pytest.approx(
        [0.045, 0.06], 0.02
    )
    low, high = parse_distribution(result["ranges"]["vary"]["outlet"]).arguments
    assert 0.035 < low < 0.041 and 0.066 < high < 0.08 and result["explains"]
    assert json.loads(Path("fit/fit.json").read_text()) | {"folder": "fit"} == result
    page = Path("fit/report.html").read_text()
    assert page.count("logged minus simulated</h4>") == 2 and "<b>" not in page
    alone = cli(COMMAND, "--out fit --json --workers 0").json
    assert alone == cli(COMMAND, "--out fit --json --workers 2").json

    Path("fit/ranges.toml").write_text(edited := "action_delay = 1\n")
    assert "was edited" in cli(COMMAND, "--out fit").err
    assert Path("fit/ranges.toml").read_text() == edited


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--column levl=x", "Did you mean level"),
        ("--column level=LIC1", "no column 'LIC1'.*It has: time, pump, level"),
        ("--column pump=level", "pump runs from.*same units"),
        ("--time clock", "--time names 'clock'"),
        ("--vary level=choice(1,2)", "give its bounds"),
        ("--action-delay choice(1,2)", "as it is known"),
        ("--minutes 0.0001", "needs at least"),
    ],
)
def test_bad_input_is_refused(cli, flags, message):
    saved(logged(TANK, TRUTH, rows=100))
    result = cli(COMMAND, flags, "--workers 0 --out fit")
    assert result.status == 2 and not Path("fit").exists()
    assert re.search(message, result.err), result.err


def test_a_simulator_that_cannot_play_the_log_is_blamed():
    class Brief(Spring):
        def derivative(self, t, x, u, p):
            return super().derivative(t, x, u, p) if t < 0.05 else [][0]

    with pytest.raises(qs.RunError, match=r"Brief failed at step 1.*IndexError"):
        fitted(CASES["spring"]._replace(env=Brief), logged(CASES["spring"], {}, rows=50))
