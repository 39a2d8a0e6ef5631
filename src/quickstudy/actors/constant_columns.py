"""The observation's columns that never changed in training, which a built-in actor ignores."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from quickstudy.actors.skills import ManagerActor, SkillActor
from quickstudy.core.errors import listed, warn
from quickstudy.core.spaces import Space
from quickstudy.core.types import Spec
from quickstudy.nets.features import ObservationLayout
from quickstudy.nets.normalizer import Normalizer

_FIELDS = ("observations", "normalizer")  # what actors call that of the observations
_MOST_NAMED = 12


def constant_columns(actor: Any, observation: Space) -> list[int]:
    """Places in one agent's flat observation, where a Discrete has a column for each value."""
    layout = ObservationLayout.of(observation)
    columns = [place for span in layout.vector_spans for place in range(*span)]
    if isinstance(actor, SkillActor):
        found = _constant_among(actor.repertoire.body.columns, actor)
    elif isinstance(actor, ManagerActor):
        body = actor.repertoire.body.columns
        used_by_skills = set(body) - _constant_among(body, actor.repertoire)
        found = _constant_among(columns, actor.manager) - used_by_skills
    else:
        found = _constant_among(columns, actor)
    return sorted(found.difference(range(*layout.mask_span or (0,))))  # a mask is still obeyed


def warn_of_constant_columns(actor: Any, spec: Spec, names: Sequence[str] = ()) -> None:
    """`names` are those of the flat observation's columns. A team's are named by their places."""
    if spec.team is None:
        columns = constant_columns(actor, spec.observation)
        found = [names[place] if names else f"obs[{place}]" for place in columns]
    else:
        actors = getattr(actor, "actors", ())  # one for each seat, or one for all
        found = [
            (f"{seat.name}'s " if len(actors) > 1 else "") + f"obs[{place}]"
            for own, seat in zip(actors, spec.team.seats, strict=False)
            for place in constant_columns(own, seat.observation)
        ]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED - 1 :] = [f"{len(found) - _MOST_NAMED + 1} more columns"]
    if found:
        them = "it" if len(found) == 1 else "them"
        warn(
            f"{listed(found, 'and')} never changed in training, so the controller ignores {them}. "
            f"If control should depend on {them}, make the simulator vary {them}."
        )


def _observation_normalizer(actor: Any) -> Normalizer | None:
    leaves = jax.tree.leaves_with_path(actor, lambda x: isinstance(x, Normalizer))
    for path, leaf in leaves:
        if isinstance(leaf, Normalizer) and getattr(path[-1], "name", "") in _FIELDS:
            return leaf
    return None


def _constant_among(columns: Sequence[int], actor: Any) -> set[int]:
    """`columns` are those that the actor's first inputs come from."""
    normalizer = _observation_normalizer(actor)
    flags = () if normalizer is None else normalizer.constant(np)
    return {place for place, is_constant in zip(columns, flags, strict=False) if is_constant}
