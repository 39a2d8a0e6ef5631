"""Every random stream of a run is named by its seed, its purpose and a counter.

So there is no generator state to save, and evaluating cannot disturb training.
"""

from typing import Literal, get_args

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.options import checked_value
from quickstudy.sampling.request import GENERATOR

# A purpose's position is part of its stream: add new ones at the end.
Purpose = Literal["init", "train", "validate", "evaluate", "adapt", "control", "record"]


def checked_seed(seed: int) -> int:
    return checked_value("seed", seed, int, at_least=0)


def run_key(seed: int, purpose: Purpose, *counters: int) -> PRNGKeyArray:
    path = (get_args(Purpose).index(purpose), *counters)
    words = np.random.SeedSequence(checked_seed(seed), spawn_key=path).generate_state(2)
    return jax.random.wrap_key_data(jax.device_put(words), impl=GENERATOR)
