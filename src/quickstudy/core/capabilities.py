"""What an algorithm declares that it can do. Refusals and `check`'s advice follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from quickstudy.core.options import checked_value, option_types
from quickstudy.core.spaces import ActionSpace, Box, Space, has_images
from quickstudy.core.teams import Team


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """An algorithm's class attribute `capabilities`. One without it has these defaults.

    What depends on its options, such as the stages of adaptation, is in its `Plan`.
    """

    actions: Literal["any", "continuous", "discrete"] = "any"
    squashes: bool = False  # its continuous actions stay within ±1, even where they lack a bound
    images: bool = True
    masks: bool = False  # it honours action masks itself, so it needs no guard
    # "shared" is one policy for all agents, and "any" is every mode and timed steps too. With
    # either it sees one agent's rows. With "whole" it is handed the team's joint vectors.
    teams: Literal["none", "shared", "any", "whole"] = "none"
    needs_tasks: bool = False  # `check` suggests it only where a hidden task varies
    reads_tasks: bool = False  # its `spec.task` turns a task into a vector, for a critic or a loss
    hides_reward: bool = False  # it can adapt without the reward, if `spec.hides_reward` says so
    samples: bool = True  # False if a trained actor never draws its actions
    # The options that make it the "non-adapting" control and the "oracle" of a comparison.
    controls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names of its options

    # These rest on private methods of the built-in algorithms.
    starts_from: Literal["nothing", "init", "skills"] = "nothing"  # by `_started_from`
    adapts_to_recorded: bool = False  # by `_adapt_to_recorded`
    learns_skills: bool = False  # `num_skills` of them, scored by `_travelled`

    def __post_init__(self) -> None:
        for name, kind in option_types(self).items():
            checked_value(f"The capability {name}", getattr(self, name), kind)

    def misfit(self, observation: Space, action: ActionSpace, team: Team | None) -> str | None:
        """Why it cannot take these spaces, or this team."""
        if team is not None:
            seats = (self.misfit(each.observation, each.action, None) for each in team.seats)
            return self._team_misfit(team) or next(filter(None, seats), None)
        if has_images(observation) and not self.images:
            return f"takes no images, and the observations are {observation}"
        if self.actions == ("discrete" if isinstance(action, Box) else "continuous"):
            return f"needs {self.actions} actions, and these are {action}"
        return None

    def _team_misfit(self, team: Team) -> str | None:
        if self.teams in ("any", "whole"):
            return None
        if team.discount_rate is not None or team.timing == "events":
            return "cannot discount by elapsed time, as --discount-rate asks"
        if self.teams == "none":
            return "controls a single agent, and this is a multi-agent environment"
        if team.mode != "decentralized":
            return f"needs one policy that all agents share, and not --multi-agent {team.mode}"
        return None
