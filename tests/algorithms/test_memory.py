import jax
import numpy as np
import pytest
from helpers import assert_same, differ, key

from quickstudy.learning.arrays import unroll
from quickstudy.methods.meta.trial_memory import Experience, GRUMemory, TrialMemory

STEPS = 6
MEMORIES = {
    "plain": lambda: GRUMemory(3, 2, 4, STEPS, key=key()),
    "trial": lambda: TrialMemory(
        3, 2, 4, STEPS, vector=3, outputs=2, key=key(), product_key=key(1)
    ),
}


def experience():
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=(STEPS, width)).astype("f4") for width in (3, 3, 2, 1, 2))
    return Experience(*numbers, done=np.arange(STEPS)[:, None] % 3 == 0)


def shaken(name):
    """A new trial memory recalls nothing."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype("f4"), MEMORIES[name]())


def sequence(memory, xs):
    """As training replays a trial."""
    one = jax.tree.map(lambda x: x[None], (memory.gru.initial_state(), xs))
    state, outputs = unroll(memory.step, *one)
    return state[0], outputs


@pytest.mark.parametrize("name", MEMORIES)
def test_a_sequence_is_its_steps_one_after_another(name):
    memory, xs = shaken(name), experience()
    state, outputs = memory.gru.initial_state(), []
    for t in range(STEPS):
        state, output = memory.step(state, jax.tree.map(lambda x, t=t: x[t], xs))
        outputs.append(output)
    expected = (state, jax.tree.map(lambda *each: np.stack(each), *outputs))
    assert_same(sequence(memory, xs), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "ignored"), [("plain", {"last_obs", "clock"}), ("trial", set())])
def test_only_the_papers_inputs_reach_the_plain_gru(name, ignored):
    memory, xs = shaken(name), experience()
    usual = sequence(memory, xs)
    for field, values in xs._asdict().items():
        changed = sequence(memory, xs._replace(**{field: values[::-1]}))
        assert differ(changed, usual) == (field not in ignored), field
