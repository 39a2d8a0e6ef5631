"""The observation's columns that never changed in training, which a built-in actor ignores."""

from collections.abc import Sequence
from typing import Any

from quickstudy.core.errors import listed, warn
from quickstudy.core.spaces import Space
from quickstudy.core.types import Spec
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.normalizer import constant_among

_MOST_NAMED = 12


def constant_columns(actor: Any, observation: Space) -> list[int]:
    """Indices in one agent's flat observation, where a Discrete has a column for each value."""
    layout = ObservationLayout.of(observation)
    columns = [place for span in layout.vector_spans for place in range(*span)]
    # A hierarchy of policies has several normalizers, and knows which columns reach each.
    own = getattr(actor, "constant_among", None)
    found = own(columns) if own else constant_among(columns, actor)
    return sorted(found.difference(range(*layout.mask_span or (0,))))  # a mask is still obeyed


def warn_of_constant_columns(actor: Any, spec: Spec, names: Sequence[str] = ()) -> None:
    """`names` are those of the flat observation's columns. A team's are named by index."""
    if spec.team is None:
        columns = constant_columns(actor, spec.observation)
        if getattr(spec.observation, "keys", None) == ("observation", "task"):  # an oracle's
            columns = [x for x in columns if x < spec.observation.members[0].size]  # type: ignore[union-attr]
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
