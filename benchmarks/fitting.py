"""`OdeEnv` against SciPy's solve_ivp, and `fit` on logs whose truth is known.

python benchmarks/fitting.py [--only PART ...] [--real FILE]

FILE is tclab_sine_test_5min_period.csv, from data/ of github.com/dowlinglab/pyomo-doe.
"""

import argparse
import contextlib
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import median

import numpy as np
from common import REPOSITORY, print_header, print_row, quickstudy
from scipy.integrate import solve_ivp

import quickstudy as qs

sys.path.append(str(REPOSITORY / "tests"))
from equation_plants import CASES, Case, logged, saved

SEEDS = range(11, 15)  # the tests and the tuning used lower ones
FLAWS = {"action_lag": {"lag": 2.0}, "action_delay": {"delay": 3}, "sensor_bias": {"bias": 8}}


class Board(qs.OdeEnv):
    """The two lumps of the TCLab's published fit."""

    step_size, max_episode_steps = 1.0, 600
    parameters = {"Ua": 0.05, "Ub": 0.02, "CpH": 5.0, "CpS": 0.5}
    states, inputs = {"TH": (20, 25), "T1": (20, 25)}, {"Q1": (0, 100)}
    outputs, set_points = ["T1"], {"T1": (30, 60)}

    def derivative(self, t, x, u, p):
        flow = p["Ub"] * (x[0] - x[1])
        return [(p["Ua"] * (22.2 - x[0]) - flow + 0.032 * u[0]) / p["CpH"], flow / p["CpS"]]


def speed(given) -> None:
    """The peer is the bare call, with its default tolerance and then with ours."""
    print_header("Plant", "`OdeEnv`", "`solve_ivp`", "Ratio", "Ratio at equal tolerance")
    for env in (Board(), *(CASES[x].env() for x in ("tank", "spring", "upright"))):
        space, p = env.action_space, env.parameters
        actions = np.random.default_rng(0).uniform(space.low, space.high, (100, 1))

        def ours(env=env, actions=actions):
            env.reset(seed=0)
            for action in actions:
                env.step(action)

        def theirs(env=env, actions=actions, p=p, **tolerances):
            x, span = np.mean(list(env.states.values()), axis=1), (0, env.step_size)
            for u in actions.ravel() if env.action_names == ["force"] else actions:
                x = solve_ivp(env.derivative, span, x, args=(u, p), **tolerances).y[:, -1]

        racers = ours, theirs, lambda theirs=theirs: theirs(rtol=1e-6, atol=1e-9)
        rounds = [[timed(each) for each in racers] for _ in range(15)]
        own, usual, tight = (median(x) / len(actions) for x in zip(*rounds, strict=True))
        cells = f"{1e6 * own:.0f} µs", f"{1e6 * usual:.0f} µs", f"{usual / own:.1f}×"
        print_row(type(env).__name__, *cells, f"{tight / own:.1f}×")


def timed(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def real(given) -> None:
    bounds = {"Ua": "0.005,0.5", "Ub": "0.001,0.5", "CpH": "1,20", "CpS": "0.01,5"}
    flags = " ".join(f"--vary {key}=loguniform({ends})" for key, ends in bounds.items())
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        found = quickstudy(f"fit {flags} --out", f"{folder}/fit", f"{__file__}:Board", given.real)
    print(f"{found['logs'][0]['rmse']['T1']:.4f} °C in {time.perf_counter() - start:.1f} s")


def one_log(folder: str, name: str, flaw: str | None, seed: int) -> tuple:
    cases = CASES | {"FMU": Case(None, {"area": (0.3, 4), "leak": (0.01, 0.2)}, ("level",), 0.01)}
    case = cases[name]
    if name == "FMU":
        case = case._replace(env=runpy.run_path(f"{folder}/tank.py")["Tank"])
    planted = {k: x * case.noise if k == "bias" else x for k, x in FLAWS.get(flaw, {}).items()}
    truth, memory = case.truth(seed), 0.8 * (seed % 2) * (name != "upright")
    log = logged(case, truth, seed, memory=memory, **planted)
    found = qs.fit(case.tasks(), saved(log, f"{folder}/{name}-{flaw}-{seed}.csv"), workers=0)
    keys = [(x, truth[key]) for key, x in found.keys.items() if x.identifiable]
    errors = [abs(x.value / true - 1) for x, true in keys]
    return errors, [x.low <= true <= x.high for x, true in keys], list(found.missing)


def recovery(given) -> None:
    """Half of the logs have noise that is correlated in time. A bias is eight times the noise."""
    plants = [*CASES, "FMU"]
    jobs = [(x, None, n) for x, n in product(plants, range(11, 19))]
    # Feedback through a lag or a delay would drop the pendulum.
    jobs += [(x, y, n) for x, y, n in product(plants, FLAWS, SEEDS[:2]) if x != "upright"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("tank.py", "tank_model.py"):
            shutil.copy(REPOSITORY / "examples" / "outside" / name, folder)
        build = "pythonfmu build -f tank_model.py -d tank.fmu"
        subprocess.run([sys.executable, "-m", *build.split()], check=True)
        with ProcessPoolExecutor() as pool:
            results = list(pool.map(one_log, [folder] * len(jobs), *zip(*jobs, strict=True)))
    print_header("Plant", "Median error", "Largest", "Covered", "Named rightly", "Named wrongly")
    for plant in plants:
        own = [
            (flaw, *x) for (name, flaw, _), x in zip(jobs, results, strict=True) if name == plant
        ]
        errors, covered = (np.concatenate([x[n] for x in own if not x[0]]) for n in (1, 2))
        named = [flaw in found for flaw, *_, found in own if flaw]
        wrong = [bool({*found} - {flaw}) for flaw, *_, found in own]
        counts = (f"{sum(x)} of {len(x)}" for x in (covered, named, wrong))
        print_row(plant, f"{np.median(errors):.2%}", f"{errors.max():.2%}", *counts)


def length(given) -> None:
    case, times = CASES["room"], []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (10_000, 100_000):
            log = saved(logged(case, case.truth(11), 11, rows), f"{folder}/{rows}.csv")
            times.append(timed(lambda log=log: qs.fit(case.tasks(), log)))
    print(f"{times[0]:.1f} s and {times[1]:.1f} s: {times[1] / times[0]:.1f}×")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, real, recovery, length)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--real", metavar="FILE")
    parsed = parser.parse_args()
    for chosen in parsed.only:
        if chosen != "real" or parsed.real:
            parts[chosen](parsed)
