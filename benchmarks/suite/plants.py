"""The plants, and what varies in each. None has settings of the learner."""

import shlex
from pathlib import Path

import quickstudy as qs
from quickstudy.cli.parser import key_values
from quickstudy.plants.distributions import parse_literal

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"

_OWN = {
    "crane": (f"{EXAMPLES}/crane.py:Crane", {"payload": "uniform(1,5)"}, {}),
    "pendulum": (
        f"{HERE}/simulators.py:Pendulum",
        {"length": "uniform(0.6,1.4)", "sign": "choice(-1,1)"},
        {},
    ),
    "navigation": ("navigation", {}, {}),
    "cartpole": (
        "CartPole-v1",
        {"length": "scale(0.5,2)", "force_mag": "choice(-10.0,10.0)"},
        {"horizon": 200},
    ),
    "oven": (
        f"{EXAMPLES}/oven.py:Oven",
        {"power": "loguniform(1000,4000)", "loss": "uniform(4,12)"},
        {},
    ),
    **{
        name: (f"{HERE}/simulators.py:{simulator}", vary, {})
        for name, simulator, vary in (
            ("exchanger", "Exchanger", {"gain": "uniform(55,130)", "lag": "uniform(4,14)"}),
            ("ph", "Neutralizer", {"acid": "uniform(0.3,0.7)", "buffer": "loguniform(0.02,0.12)"}),
            ("drum", "Drum", {"area": "loguniform(0.5,2)", "outflow": "uniform(0.25,0.75)"}),
            ("tanks", "FourTanks", {"split": "uniform(0.55,0.85)", "pump": "uniform(0.75,1.4)"}),
            ("drone", "Drone", {"mass": "uniform(0.6,1.5)", "imbalance": "uniform(-0.1,0.1)"}),
            ("stage", "Stage", {"angle": "uniform(-2.5,2.5)", "speed": "uniform(0.1,0.2)"}),
        )
    },
    "cheetah-vel": ("cheetah-vel", {}, {"env_args": {"max_speed": 3}, "horizon": 200}),
    "ant": (
        "Ant-v5",
        {"model.body(torso).mass": "scale(0.5,4)", "model.geom_friction": "scale(0.5,2)"},
        {"env_args": {"include_cfrc_ext_in_observation": False}, "horizon": 200},
    ),
}
PLANTS = [*_OWN, *sorted(script.stem for script in (EXAMPLES / "outside").glob("*.sh"))]


def family(plant: str, **options):
    env, vary, own = _OWN.get(plant) or _as_in_its_script(plant)
    return qs.tasks(env, **{"vary": vary} | own | options)


def _as_in_its_script(plant: str) -> tuple[str, dict, dict]:
    script = (EXAMPLES / "outside" / f"{plant}.sh").read_text()
    env, *words = shlex.split(script.partition("quickstudy study")[2].replace("\\\n", ""))
    flags = list(zip(words[::2], words[1::2], strict=True))
    vary, env_args = (
        key_values(flag, [value for name, value in flags if name == flag])
        for flag in ("--vary", "--env-arg")
    )
    env_args = {key: parse_literal(value) for key, value in env_args.items()}
    horizon = {name[2:]: int(value) for name, value in flags if name == "--horizon"}
    others = {"on_end": dict(flags).get("--on-end"), "env_args": env_args}
    return env.replace("examples/", f"{EXAMPLES}/"), vary, horizon | others
