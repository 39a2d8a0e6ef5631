"""Choosing between the two routes, by matches on new tasks.

The model route learns first, as it is the quicker. The critics join later, and their policy takes
over if it wins. It is the slower learner, so it is never given up for being behind.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from quickstudy.belief.tuning import TUNING


class Contest(NamedTuple):
    steps: Int[np.ndarray, ""]  # played in training
    updates: Float[np.ndarray, ""]  # that those steps have earned
    next_match: Int[np.ndarray, ""]  # the steps from which it is due
    moments: Float[np.ndarray, " 3"]  # of the match under way: Σ1, Σlead and Σlead², over its tasks
    critic_wins: Int[np.ndarray, ""]  # in a row, up to the last whole match; below 0 it is out
    critic_leads: Bool[np.ndarray, ""]

    @classmethod
    def empty(cls, trial_steps: int) -> "Contest":
        first = TUNING.steps_per_match_step * TUNING.match_tasks * trial_steps  # twice its cost
        steps, due, wins = (np.array(x, np.int64) for x in (0, first, 0))
        return cls(steps, np.zeros(()), due, np.zeros(3), wins, np.zeros((), bool))

    @property
    def routes(self) -> tuple[str, ...]:
        """Those that now learn and play. The first one leads: its policy is the controller."""
        if self.critic_wins >= TUNING.decisive_wins:
            return ("critic",)
        if self.critic_wins < 0:
            return ("model",)
        if self.critic_leads:
            return ("critic", "model")
        return ("model", "critic") if self.updates >= TUNING.challenge_updates else ("model",)

    @property
    def is_match_due(self) -> bool:
        """A match takes a batch of tasks in each iteration, so that none of those gets long."""
        may_begin = self.steps >= self.next_match and self.updates >= 2 * TUNING.challenge_updates
        return len(self.routes) == 2 and bool(self.moments[0] or may_begin)

    def settled(self) -> "Contest":
        """With only the leading route left."""
        wins = TUNING.decisive_wins if self.critic_leads else -1
        return self._replace(critic_wins=np.array(wins, np.int64))

    def after_training(self, steps: int, updates: float) -> "Contest":
        return self._replace(
            steps=np.array(self.steps + steps), updates=np.array(self.updates + updates)
        )

    def after_batch(self, leads: Float[np.ndarray, " tasks"], steps: int) -> "Contest":
        """`leads` are the critic's returns less the model's. A win needs one standard error, since
        on a tie the model's policy is the smaller and the more precise."""
        count, total, squares = moments = self.moments + np.vander(leads, 3, True).sum(axis=0)
        since = self.next_match if self.moments[0] else self.steps
        due = np.array(since + TUNING.steps_per_match_step * steps)
        contest = self._replace(next_match=due, moments=moments)
        if count < TUNING.min_match_tasks:
            return contest
        lead = total / count
        error = np.sqrt(max(squares / count - lead**2, 0) / (count - 1))
        if count < TUNING.match_tasks:  # until it is over, a tie changes nothing
            return contest._replace(
                critic_leads=np.array(lead > (-error if self.critic_leads else error))
            )
        has_won = np.array(lead > error)
        wins = np.array((self.critic_wins + 1) * has_won)
        return contest._replace(moments=np.zeros(3), critic_wins=wins, critic_leads=has_won)
