"""What a simulator's observations and actions are called."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.family import Family
from quickstudy.core.spaces import Group, Space, indexed, without_mask
from quickstudy.plants.wrappers import find_in_layers

_ATTRIBUTES = {
    "observation": ("observation_names", "obs_names", "state_names", "outputs"),
    "action": ("action_names", "inputs"),
}


class Names(NamedTuple):
    observation: list[str]  # of the flat observation's columns
    action: list[str]


def column_names(
    family: Family, observation: Sequence[str] | str | None, action: Sequence[str] | str | None
) -> Names:
    """The names that the user gave, or else the simulator's own, or else indices such as obs[0]."""
    sizes = family.spaces[1].policy_action[0]
    usual = Names(_places(without_mask(family.spaces[0]), "obs"), indexed("action", sizes))
    own, found = _own_names(family), []
    for part, given, places in zip(Names._fields, (observation, action), usual, strict=True):
        words = [given] if isinstance(given, str) else given or ()
        names = [name.strip() for word in words for name in str(word).split(",") if name.strip()]
        if given is not None and not len(names) == len(set(names)) == len(places):
            raise InputError(
                f"--{part}-names needs {len(places)} different names, one for each of "
                f"{family.name}'s columns, and not {names}."
            )
        fitting = (x for x in own[part] if len(x) == len(set(x)) == len(places))
        found.append(names or next(fitting, places))
    return Names(*found)


def _own_names(family: Family) -> dict[str, list[list[str]]]:
    def listed(env: Any) -> dict[str, list[list[str]]]:
        found = {k: [find_in_layers(env, name) for name in x] for k, x in _ATTRIBUTES.items()}
        return {part: [list(x) for x in lists if _are_names(x)] for part, lists in found.items()}

    if not family.has_instances:
        return listed(family.env)
    (task,) = family.sample(np.random.default_rng(0), 1, "train")
    with blamed_on(f"{family.name} failed while starting"), closing(family.open(task)) as instance:
        return listed(getattr(instance, "env", None))


def _are_names(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and all(isinstance(x, str) for x in value)


def _places(space: Space, name: str) -> list[str]:
    if not isinstance(space, Group):
        return [name] if space.size == 1 else indexed(name, (space.size,))
    keys = space.keys or [f"{name}[{n}]" for n in range(len(space.members))]
    return [
        x
        for key, member in zip(keys, space.members, strict=True)
        for x in _places(member, str(key))
    ]
