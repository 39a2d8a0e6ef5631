"""What every episode must be, whichever format held it."""

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.data.demos.episodes import Demonstrations, Episode, each_member, members, shapes_of
from quickstudy.data.demos.tables import numeric
from quickstudy.data.demos.task_marks import on_task, task_of


def checked(found: Demonstrations) -> Demonstrations:
    if not found.episodes:
        raise InputError(f"{found.name} has no episodes. Record some first.")
    episodes = []
    for number, episode in enumerate(found.episodes):
        name = f"{found.name}, episode {number}"
        episodes.append(_checked_episode(name, episode))
        require_alike(name, episodes[-1], episodes[0])
    return found._replace(episodes=episodes)


def _checked_episode(name: str, episode: Episode) -> Episode:
    def numbers(what: str, values: object, *lengths: int) -> np.ndarray:
        try:
            array = numeric(f"{name}: {what}", np.asarray(values))
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{name}: the rows of {what} differ in width.") from None
        if not array.size or (lengths and len(array) not in lengths):
            wanted = f"{lengths[0]} actions, and " if lengths else ""
            raise InputError(f"{name} has {wanted}{what} of shape {array.shape}. Drop or mend it.")
        if not np.isfinite(array).all():
            step = np.argwhere(~np.isfinite(array))[0, 0]
            raise InputError(f"{name} has NaN or infinity in {what}, at step {step}. Mend it.")
        return array

    actions, rewards = numbers("actions", episode.actions), episode.rewards
    steps = len(actions)
    obs = each_member(lambda x: numbers("observations", x, steps, steps + 1), episode.observations)
    if len(set(map(len, members(obs).values()))) != 1:
        raise InputError(f"{name} has no observations, or their parts differ in length.")
    if rewards is not None:
        rewards = numbers("rewards", numbers("rewards", rewards, steps).reshape(-1), steps)
    return on_task(Episode(obs, actions, rewards, episode.terminated), task_of(episode))


def require_alike(name: str, episode: Episode, first: Episode) -> None:
    shapes, usual = (
        (shapes_of(each.observations), each.actions.shape[1:]) for each in (episode, first)
    )
    if shapes != usual:
        found, wanted = (f"{obs.get('', obs)} and {action}" for obs, action in (shapes, usual))
        raise InputError(
            f"{name} has observations and actions of shapes {found}, but the first episode has "
            f"{wanted}. Keep the recordings of one environment together."
        )
