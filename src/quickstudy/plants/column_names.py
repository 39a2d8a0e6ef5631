"""What a simulator's observations and actions are called, their units, and its sample time."""

import math
from collections.abc import Sequence
from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.family import Family
from quickstudy.core.spaces import Group, Space, indexed, without_mask
from quickstudy.core.types import Names
from quickstudy.plants.transforms.imperfections import mean_biases
from quickstudy.plants.wrappers import find_in_layers

_ATTRIBUTES = {
    "observation": ("observation_names", "obs_names", "state_names", "outputs"),
    "action": ("action_names", "inputs"),
}
_SAMPLE_TIMES = ("step_size", "dt")


def column_names(
    family: Family,
    observation: Sequence[str] | str | None = None,
    action: Sequence[str] | str | None = None,
) -> Names:
    """The names that the user gave, or else the simulator's own, or else indices such as obs[0]."""
    parts, sizes = family.spaces[1].parts, family.spaces[1].policy_action[0]
    entries = _places(parts, "action") if parts and parts.keys else indexed("action", sizes)
    usual = _places(without_mask(family.spaces[0]), "obs", is_action=False), entries
    own, found, units = _declared(family), [], dict[str, str]()
    for part, given, places in zip(_ATTRIBUTES, (observation, action), usual, strict=True):
        words = [given] if isinstance(given, str) else given or ()
        names = [name.strip() for word in words for name in str(word).split(",") if name.strip()]
        if given is not None and not len(names) == len(set(names)) == len(places):
            raise InputError(
                f"--{part}-names needs {len(places)} different names, one for each of "
                f"{family.name}'s columns, and not {names}."
            )
        lists = (list(own[x]) for x in _ATTRIBUTES[part] if _are_texts(own[x]))
        declared = next((x for x in lists if len(x) == len(set(x)) == len(places)), places)
        found.append(tuple(names or declared))
        if _are_texts(listed := own[f"{part}_units"]) and len(listed) == len(places):
            units |= {name: x for name, x in zip(found[-1], listed, strict=True) if x}
    times = (float(own[x]) for x in _SAMPLE_TIMES if isinstance(own[x], Real))
    seconds = (x for x in times if 0 < x < math.inf)
    return Names(
        found[0], found[1], tuple(units.items()), next(seconds, None), mean_biases(family.plain)
    )


def _declared(family: Family) -> dict[str, Any]:
    def listed(env: Any) -> dict[str, Any]:
        names = (x for part, own in _ATTRIBUTES.items() for x in (*own, f"{part}_units"))
        return {name: find_in_layers(env, name) for name in (*names, *_SAMPLE_TIMES)}

    if not family.has_instances:
        return listed(family.env)
    (task,) = family.sample(np.random.default_rng(0), 1, "train")
    with blamed_on(f"{family.name} failed while starting"), closing(family.open(task)) as instance:
        return listed(getattr(instance, "env", None))


def _are_texts(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and all(isinstance(x, str) for x in value)


def _places(space: Space, name: str, is_action: bool = True) -> list[str]:
    """A choice is one number in an action, and a flag for each value in an observation."""
    if not isinstance(space, Group):
        size = math.prod(space.shape) if is_action else space.size
        return [name] if size == 1 else indexed(name, (size,))
    keys = space.keys or [f"{name}[{n}]" for n in range(len(space.members))]
    return [
        x
        for key, member in zip(keys, space.members, strict=True)
        for x in _places(member, str(key), is_action)
    ]
