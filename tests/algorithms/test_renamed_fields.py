"""Checkpoints are keyed by field path, and format 2 renamed some fields."""

import jax
import numpy as np
import pytest
from helpers import REPOSITORY, assert_same

import quickstudy as qs
from quickstudy.core.files import read_arrays
from quickstudy.runs.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from quickstudy.runs.storage.config import Progress

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"


def test_rl2s_memory_gets_the_arrays_that_format_1_kept_beside_it():
    stored, _ = read_arrays(SAMPLES / "rl2" / "checkpoints" / "last.safetensors")
    learner = qs.load(SAMPLES / "rl2", checkpoint="last").state.learner
    for role in ("policy", "critic"):
        memory, old = getattr(learner, role).parameters.memory, f"state/learner/{role}/parameters/"
        assert_same(memory.gru.input_weights, stored[old + "gru/input_weights"])
        for name in ("write_state", "write_action", "query", "read"):
            assert_same(getattr(memory, name), stored[old + name])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("policy/parameters/eyes/cnns", "policy/parameters/encoder/cnns"),
        ("stream/tally/returns", "trpo/statistics/returns"),
        ("learned/tally/returns", "trpo/statistics/returns"),
        ("tallies/0/returns", "statistics/0/returns"),
        ("trainee/parameters/eyes/cnns", "policy/parameters/encoder/cnns"),
        ("learner/soft/policy", "learner/sac/policy"),
        ("policy/parameters/gru/bias", "policy/parameters/gru/bias"),  # recurrent PPO's
        ("stream/tally/returns", "stream/statistics/returns"),  # a user's field, around PPO's state
    ],
)
def test_an_old_path_fills_the_field_that_the_state_has_now(old, new, tmp_path):
    def nested(path, value):
        for name in reversed(path.split("/")):
            value = {name: value}
        return value

    file, values = tmp_path / "last.safetensors", np.arange(3.0)
    save_checkpoint(file, Checkpoint(nested(old, values), Progress(), np.zeros(0)))
    state = load_checkpoint(file, nested(new, np.zeros(3))).state
    assert jax.tree.leaves(state)[0].tolist() == [0, 1, 2]
