"""The default learner: it estimates the plant's conditions, and acts on that estimate.

Start at `algorithm`. Each module imports only those below it.

    algorithm    the options, the state, and one iteration of playing and learning
    losses       every loss, as named terms; a new term goes there
    actor        the deployed controller, and the explorer that plays the training trials
    trials       playing trials, storing them, and replaying them as training batches
    calibration  honest intervals for the estimate, and the threshold of `unfamiliar`
    estimator    from the steps so far to a posterior over the conditions
    networks     the standardized inputs, the policy and the critics
    tuning       every tuning constant, with its reason

Checkpoints are keyed by the field names of `algorithm.State` and of all that it holds. Renaming
one needs a migration in `runs/storage/checkpoint.py`.
"""
