"""`--worst-case`: which replayed steps the policy and the critics learn from.

Learning from the worst tasks alone collapses, so they are weighted instead, and the tasks that are
played stay as they are (after Greenberg et al. 2023).
"""

import numpy as np

from quickstudy.algorithms.trials.replaying import Steps


def row_chances(steps: Steps, rows: int, worst_share: float | None) -> np.ndarray | None:
    """For each of the first `rows`. Half goes to the worst tasks, and half to all alike.

    A task is judged by a fit of the reward to θ, since a trial may also be bad by its start or by
    luck, and favouring those would bias the critics.
    """
    if worst_share is None:
        return None
    task = np.asarray(steps.task if steps.task.shape[1] else steps.now.belief, float)[:rows]
    features = np.hstack([np.ones((rows, 1)), task, task**2])
    expected = features @ np.linalg.lstsq(features, np.asarray(steps.reward)[:rows])[0]
    is_worst = expected <= np.quantile(expected, worst_share)
    return (1 / rows + is_worst / is_worst.sum()) / 2
