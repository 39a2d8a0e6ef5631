"""Synthetic demonstrations, and writers of other projects' layouts."""

import json

import h5py
import numpy as np

import quickstudy as qs
from quickstudy.extras.demos.episodes import members

LENGTHS = (3, 4, 2)


def episodes(lengths=LENGTHS, width=11, seed=0):
    """The first ends by termination. With 11 columns, obs_10 must follow obs_9."""
    rng = np.random.default_rng(seed)

    def values(*shape):
        return rng.integers(-40, 40, shape) / 16

    return [
        qs.Episode(values(n + 1, width), values(n, 2), values(n), number == 0)
        for number, n in enumerate(lengths)
    ]


def flat(given):
    ends = np.cumsum([len(each.actions) for each in given]) - 1
    terminals, timeouts = np.zeros((2, ends[-1] + 1), bool)
    for end, each in zip(ends, given, strict=True):
        (terminals if each.terminated else timeouts)[end] = True
    return {
        "observations": np.concatenate([each.observations[:-1] for each in given]),
        "next_observations": np.concatenate([each.observations[1:] for each in given]),
        "actions": np.concatenate([each.actions for each in given]),
        "rewards": np.concatenate([each.rewards for each in given]),
        "terminals": terminals,
        "timeouts": timeouts,
    }


def table(given):
    """The header and the rows of a clean CSV, as text."""
    width = given[0].observations.shape[1]
    names = [
        "episode",
        *(f"obs_{i}" for i in range(width)),
        "action_0",
        "action_1",
        "reward",
        "done",
    ]
    rows = [
        [str(number), *map(str, (*obs, *action, reward)), str(int(step == len(each.actions) - 1))]
        for number, each in enumerate(given)
        for step, (obs, action, reward) in enumerate(zip(*each[:3], strict=False))
    ]
    return [names, *rows]


def text_of(rows, delimiter=",", ending="\n"):
    def quoted(cell):
        return f'"{cell}"' if delimiter in cell or "\n" in cell else cell

    return "".join(delimiter.join(map(quoted, row)) + ending for row in rows)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return path


def json_lines(records):
    return "".join(json.dumps(each, default=lambda x: x.tolist()) + "\n" for each in records)


def assert_episodes(found, expected, *, last=True, endings=False):
    """`last` says that each episode's last observation must be there too."""
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected, strict=True):
        assert members(got.observations).keys() == members(wanted.observations).keys()
        for key, values in members(wanted.observations).items():
            np.testing.assert_array_equal(
                members(got.observations)[key], values[: None if last else -1]
            )
        np.testing.assert_array_equal(got.actions, wanted.actions)
        np.testing.assert_array_equal(got.rewards, wanted.rewards)
        assert not endings or got.terminated is wanted.terminated
