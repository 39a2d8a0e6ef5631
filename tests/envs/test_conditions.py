"""`--conditions`: a table of measured units."""

from pathlib import Path

import numpy as np
import plants
import pytest
from helpers import SMALL_FLAGS, assert_same_episodes
from plants import Slider

import quickstudy as qs

ROWS = [(f"<b>{n}</b>", 1 + n / 8, n % 3 / 4) for n in range(10)]
SPLITS = ("train", "validation", "test")


def table(header="serial,mass,drag", rows=ROWS):
    Path("units.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return "units.csv"


def units(family, split, seed=0):
    tasks = family.sample(np.random.default_rng(seed), 30, split)
    return {(task["mass"], task["drag"]) for task in tasks}


def test_rows_reach_the_simulator_whole_and_are_split_by_their_values():
    family = qs.tasks(Slider, conditions=table())
    splits = [units(family, split) for split in SPLITS]
    assert list(map(len, splits)) == [6, 2, 2] and set.union(*splits) == {row[1:] for row in ROWS}
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    assert_same_episodes(family, tasks, lambda task: Slider(**task))

    reordered = qs.tasks(Slider, conditions=table(rows=[*ROWS[::-1], ("twin", *ROWS[0][1:])]))
    assert [units(reordered, split, seed=1) for split in SPLITS] == splits


def test_other_keys_can_vary_on_top_and_beyond():
    table("serial,mass,weight")
    family = qs.tasks(
        Slider,
        conditions="units.csv",
        vary={"drag": "uniform(0,1)"},
        vary_ood={"mass": "choice(9)"},
    )
    assert len(units(family, "test")) == 30 and {mass for mass, _ in units(family, "ood")} == {9}


def test_a_compiled_family_takes_one_too():
    family = qs.tasks("gymnax/Pendulum-v1", conditions=table("serial,l,batch"))
    tasks = family.sample(np.random.default_rng(0), 6, "train")
    assert len({float(task["l"]) for task in tasks} & {row[1] for row in ROWS}) == 6


def test_labels_do_not_go_to_kwargs():
    def make(**kwargs):
        return Slider(kwargs.get("weight", 1) / 9.81)

    family = qs.tasks(make, conditions=table("serial,weight,batch"))
    assert family.sample(np.random.default_rng(0), 1, "train")[0].keys() == {"weight"}


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        *(
            (f"serial,{name},drag", ROWS, "Call it mass")
            for name in ("Mass", "mas", "msas", "mass (kg)", "Mass [kg]", "mass_kg", "mass/kg")
        ),
        ("serial,weight,batch", ROWS, r"No column.*\n  mass=1"),
        ("serial,mass,drag", ROWS[:2], "three different rows"),
        ("serial,mass,drag", [*ROWS, ("x", "", 0)], "line 12, mass is empty"),
        ("serial,mass,drag", [("x", "heavy", 0), *ROWS], "line 2.*heavy"),
        ("serial,mass,drag", [*ROWS, ("x", "inf", 0)], "line 12.*inf"),
    ],
)
def test_a_doubtful_table_is_refused(header, rows, message):
    with pytest.raises(qs.InputError, match=message):
        qs.tasks(Slider, conditions=table(header, rows))


def test_a_key_has_one_source():
    with pytest.raises(qs.InputError, match="both --conditions and --vary"):
        qs.tasks(Slider, conditions=table(), vary={"mass": "uniform(1,2)"})


def test_a_run_keeps_its_table_and_reports_each_unit(cli):
    slider = Path(f"{plants.__file__}:Slider")
    options = f"--conditions {table()} --iterations 2 --workers 0 --out run"
    assert cli("train maml", slider, SMALL_FLAGS, options).status == 0
    held_out = units(qs.tasks(Slider, conditions="units.csv"), "test")
    Path("units.csv").unlink()

    scored = cli("eval run --json").json
    assert scored["held_out"] and scored["tasks"] == 2
    assert cli("eval run --env-arg drag=0 --json").json["tasks"] == 2
    assert cli("report run").status == 0
    page = Path("run/report.html").read_text()
    assert "<b>" not in page and "--conditions" in page
    assert {row[1:] for n, row in enumerate(ROWS) if f"&lt;b&gt;{n}&lt;" in page} == held_out


@pytest.mark.filterwarnings("ignore:The column .* is taken as a label")
@pytest.mark.parametrize("cells", [["TX", "CA"], [3, 4]])
@pytest.mark.parametrize("label", ["state", "time", "episode", "name", "batch_id"])
def test_a_column_named_like_an_attribute_that_is_no_parameter_is_a_label(label, cells):
    class Counting(Slider):
        def __init__(self, **kwargs):
            self.mass, self.drag, self.name, self.time, self.episode = 1.0, 0.0, "cart", 0.0, 0
            vars(self).update(kwargs)

        def reset(self, **options):
            self.episode += 1
            return super().reset(**options)

        def step(self, action):
            self.time += 0.2
            return super().step(action)

    rows = [(cells[number % 2], *row[1:]) for number, row in enumerate(ROWS)]
    family = qs.tasks(Counting, conditions=table(f"{label},mass,drag", rows))
    assert family.sample(np.random.default_rng(0), 1, "train")[0].keys() == {"mass", "drag"}
