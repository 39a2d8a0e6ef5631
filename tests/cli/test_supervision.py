"""What a command says about a simulator that hangs, warns or needs much memory."""

import json
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import GOALS, SMALL, SMALL_FLAGS, key, line_tasks, simulator
from sleepers import Grumbler, Wide

import quickstudy as qs
from quickstudy.core import activity
from quickstudy.learning.normalizer import Normalizer
from quickstudy.plants.checks import refusals
from quickstudy.runs import memory
from quickstudy.runs.scoring import closing_sizes, scoring_bytes
from quickstudy.sampling.layout import Layout

GRUMBLER = Path(f"{Path(__file__).parents[1] / 'sleepers.py'}:Grumbler")
FAULTY = f"{GOALS} {SMALL_FLAGS} --env-arg fault=hang --env-arg trigger=trigger --env-arg once=true"


def recorded_layout():
    layout = json.loads(Path("run/config.json").read_text())["layout"]
    return layout["workers"], layout["worker_timeout"]


def test_a_timeout_gets_a_worker_also_for_a_run_that_had_none(cli):
    assert (
        cli(
            "train maml", simulator("Faulty"), FAULTY, "--iterations 1 --workers 0 --out run"
        ).status
        == 0
    )
    assert recorded_layout() == (0, None)
    Path("trigger").touch()
    result = cli("eval run --tasks 4 --episodes 5 --worker-timeout 0.5")
    assert result.status == 0 and "hung" in result.err and not Path("trigger").exists()

    qs.resume("run", line_tasks(), iterations=2, worker_timeout=30)
    assert recorded_layout()[0] >= 1 and recorded_layout()[1] == 30
    assert cli("eval run --tasks 4 --episodes 5 --workers 0").status == 0


@pytest.mark.parametrize("timeout", [2, 60])
def test_only_a_timeout_that_was_given_asks_for_a_worker(timeout):
    family = line_tasks()
    assert Layout().resolved(family, 1).workers == 0
    assert Layout(worker_timeout=timeout).resolved(family, 1).workers == 1
    assert Layout(0, 8, 60.0).relaunched().resolved(family, 1).workers == 0


def test_a_timeout_conflicts_with_no_workers(cli):
    result = cli("check", simulator("Line"), "--workers 0 --worker-timeout 2")
    assert result.status == 2 and "conflicts with --workers 0" in result.err
    with pytest.warns(qs.QuickstudyWarning, match="conflicts"):
        qs.train(qs.MAML(**SMALL), line_tasks(), iterations=1, workers=0, worker_timeout=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_warning_is_shown_once_and_clean(cli, workers):
    result = cli("check", GRUMBLER, f"{GOALS} --workers {workers}")
    shown = [line for line in result.err.splitlines() if line.startswith("warning")]
    assert shown == ["warning: the bounds are loose", "warning: the solver is stiff"]


def test_a_workers_warning_reaches_python():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        with qs.Sampler(qs.tasks(Grumbler), workers=2, num_envs=2, worker_timeout=30) as sampler:
            sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=2)
    assert sum("the solver is stiff" in str(each.message) for each in caught) == 1


def test_memory_counts_the_whole_episodes_of_validation_and_evaluation(monkeypatch):
    family, ppo = qs.tasks(Wide, horizon=2000), qs.PPO()
    plan, episode = ppo.plan(family.spec), 2000 * 2000 * 4
    # Each row of a validation's 16 episodes has two observations, and is copied once.
    assert memory.peak_bytes(plan, family) > 16 * 4 * episode > plan.memory_bytes
    closing = next(closing_sizes(plan, family, iterations=10**6))
    assert scoring_bytes(plan, family.spec, 1, closing.episodes, 0) <= 2**30

    said = []
    with activity.doing("train", listener=said.append):
        memory.require_memory_for_run(ppo, qs.tasks(Wide, horizon=20))
        memory.require_memory_for_run(ppo, family)
    assert len(said) == 1 and "GiB of memory" in said[0]
    monkeypatch.setattr(refusals, "usable_memory", lambda: 2**30)
    with pytest.raises(qs.InputError, match="--horizon"):
        memory.require_memory_for_run(ppo, family)


def test_the_statistics_of_a_wide_batch_take_no_copy_of_it():
    obs = np.random.default_rng(0).normal(3, 2, (4000, 4000)).astype(np.float32)
    valid = np.arange(4000) % 3 > 0
    tracemalloc.start()
    normalizer = Normalizer.empty(4000).updated(obs, valid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < obs.nbytes / 2
    np.testing.assert_allclose(normalizer.mean, obs[valid].mean(axis=0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(normalizer.variance, obs[valid].var(axis=0, dtype=float), rtol=1e-6)
