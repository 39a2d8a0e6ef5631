"""The algorithms' names. Listing them imports none."""

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.options import flag
from quickstudy.core.spaces import ActionSpace, Box, Space, has_images
from quickstudy.core.teams import Team
from quickstudy.core.user_code import import_user_module, load_attribute, split_reference

_METHODS = ("plan", "init", "iterate", "adapt", "actor")


class Entry(NamedTuple):
    path: str
    summary: str
    needs_tasks: bool = True
    takes_images: bool = False
    aliases: Mapping[str, str] = MappingProxyType({})  # other names of options
    actions: Literal["any", "continuous", "discrete"] = "any"
    teams: Literal["none", "shared", "any"] = "none"

    def misfit(self, observation: Space, action: ActionSpace, team: Team | None) -> str | None:
        """Why it cannot take these spaces, or this team."""
        if team is not None:
            seats = (self.misfit(each.observation, each.action, None) for each in team.seats)
            return self._team_misfit(team) or next(filter(None, seats), None)
        if has_images(observation) and not self.takes_images:
            return f"takes no images, and the observations are {observation}"
        if self.actions == ("discrete" if isinstance(action, Box) else "continuous"):
            return f"needs {self.actions} actions, and these are {action}"
        return None

    def _team_misfit(self, team: Team) -> str | None:
        if self.teams != "any" and (team.discount_rate is not None or team.timing == "events"):
            return "cannot discount by elapsed time, as --discount-rate asks"
        if self.teams == "none":
            return "controls a single agent, and this is a multi-agent environment"
        if self.teams == "shared" and team.mode != "decentralized":
            return f"needs one policy that all agents share, and not --multi-agent {team.mode}"
        return None


# Those of TESP's PyTorch port.
_TESP_ALIASES = {
    "eta": "embedding_penalty",
    "tau": "gae_lambda",
    "meta_lr": "inner_lr",
    "lr_ppo": "learning_rate",
    "te_hidden_size": "encoder_size",
    "te_output_size": "embedding_size",
    "fast_update_time": "inner_steps",
    "meta_update_time": "iterations",
    "ppo_update_time": "outer_steps",
    "clip_param": "clip_range",
    "num_workers": "workers",
    "output_folder": "out",
}


ALGORITHMS = {
    "maml": Entry(
        "quickstudy.algorithms.meta.maml:MAML",
        "adapts by gradient steps; TRPO outer step",
        teams="shared",
    ),
    "meta-sgd": Entry(
        "quickstudy.algorithms.meta.meta_sgd:MetaSGD",
        "MAML that also learns its step sizes",
        teams="shared",
    ),
    "promp": Entry(
        "quickstudy.algorithms.meta.promp:ProMP",
        "MAML with PPO's outer step, by Adam",
        teams="shared",
    ),
    "reptile": Entry(
        "quickstudy.algorithms.meta.reptile:Reptile",
        "moves toward the adapted policies",
        teams="shared",
    ),
    "rl2": Entry(
        "quickstudy.algorithms.meta.rl2:RL2",
        "adapts in its memory, from episode to episode",
        teams="shared",
        takes_images=True,
    ),
    "tesp": Entry(
        "quickstudy.algorithms.meta.tesp:TESP",
        "adapts a task encoder; the policy is shared",
        aliases=_TESP_ALIASES,
    ),
    "pearl": Entry(
        "quickstudy.algorithms.meta.pearl:PEARL",
        "adapts a belief about the task; learns from replayed steps",
        actions="continuous",
    ),
    "ppo": Entry(
        "quickstudy.algorithms.actor_critic.ppo:PPO",
        "does not adapt; clipped steps on minibatches",
        teams="any",
        needs_tasks=False,
        takes_images=True,
    ),
    "trpo": Entry(
        "quickstudy.algorithms.actor_critic.trpo:TRPO",
        "does not adapt; natural-gradient steps in a trust region",
        teams="any",
        needs_tasks=False,
        takes_images=True,
    ),
    "a2c": Entry(
        "quickstudy.algorithms.actor_critic.a2c:A2C",
        "does not adapt; a gradient step on every few rows",
        teams="any",
        needs_tasks=False,
        takes_images=True,
    ),
    "sac": Entry(
        "quickstudy.algorithms.off_policy.sac:SAC",
        "does not adapt; replays steps, for a random policy",
        needs_tasks=False,
        takes_images=True,
        actions="continuous",
    ),
    "td3": Entry(
        "quickstudy.algorithms.off_policy.td3:TD3",
        "does not adapt; replays steps, for a deterministic policy",
        needs_tasks=False,
        takes_images=True,
        actions="continuous",
    ),
    "ddpg": Entry(
        "quickstudy.algorithms.off_policy.ddpg:DDPG",
        "does not adapt; TD3 without its guards",
        needs_tasks=False,
        takes_images=True,
        actions="continuous",
    ),
    "dqn": Entry(
        "quickstudy.algorithms.off_policy.dqn:DQN",
        "does not adapt; replays steps, for the value of each action",
        needs_tasks=False,
        takes_images=True,
        actions="discrete",
    ),
    "bc": Entry(
        "quickstudy.algorithms.imitation.bc:BC",
        "does not adapt; copies --demos",
        needs_tasks=False,
        takes_images=True,
    ),
    "mcpo": Entry(
        "quickstudy.algorithms.imitation.mcpo:MCPO",
        "does not adapt; starts near --demos, and goes on to surpass them",
        needs_tasks=False,
    ),
    "skills": Entry(
        "quickstudy.algorithms.hierarchy.skills:Skills",
        "needs no reward; learns several ways to move",
        needs_tasks=False,
    ),
    "manager": Entry(
        "quickstudy.algorithms.hierarchy.manager:Manager",
        "does not adapt; picks among the --skills of another run",
        needs_tasks=False,
    ),
}


def algorithm_class(name: str, import_path: str | None = None) -> type:
    """A built-in algorithm, or a user's `file.py:Class`, which this imports."""
    if name in ALGORITHMS:
        module, attribute = split_reference(ALGORITHMS[name].path)
        return getattr(import_module(module), attribute)
    if ":" not in name:
        raise InputError(
            f"There is no algorithm {name!r}.{suggestion(name, ALGORITHMS)} Give one of "
            f"{', '.join(ALGORITHMS)}, or file.py:Class."
        )
    location, attribute = split_reference(name)
    found = load_attribute(import_user_module(location, import_path), location, attribute)
    check_algorithm_class(found)
    return found


def check_algorithm_class(cls: Any) -> None:
    is_dataclass = isinstance(cls, type) and dataclasses.is_dataclass(cls)
    if not is_dataclass or not all(hasattr(cls, method) for method in _METHODS):
        raise InputError(
            f"{getattr(cls, '__name__', cls)} is not an algorithm, such as qs.MAML(). One is a "
            f"dataclass of options with the methods {', '.join(_METHODS)}."
        )


def option_aliases(name: str) -> Mapping[str, str]:
    return ALGORITHMS[name].aliases if name in ALGORITHMS else {}


def builtin_name(cls: type) -> str | None:
    path = f"{cls.__module__}:{cls.__qualname__}"
    return next((name for name, entry in ALGORITHMS.items() if entry.path == path), None)


def make_algorithm(cls: type, options: Mapping[str, Any]) -> Any:
    known = [field.name for field in dataclasses.fields(cls)]
    for name in options:
        if name not in known:
            raise InputError(
                f"{builtin_name(cls) or cls.__name__} has no option {flag(name)}."
                f"{suggestion(flag(name), map(flag, known))}"
            )
    try:
        return cls(**options)
    except TypeError as error:
        raise InputError(f"Cannot make {cls.__name__} from its options: {error}.") from error
