"""The default learner: it estimates the plant's conditions, and acts on that estimate.

Start at `algorithm`. Each module imports only those below it.

    algorithm     the learner as training sees it
    iteration     one iteration of playing and learning
    teaching      starting from the user's controller
    controls      starting the oracle and the blind control from what `belief` has learned
    state         all that is learned and kept
    options       the options, and what follows from them
    contest       the choice between the two routes by which the policy can learn
    model_route   the updates of the model, and of the policy that follows its gradient
    critic_route  the updates of SAC
    estimation    the updates of the estimator
    settings      what those three are given
    listed        moving replayed trials to new tasks, if theirs come from a fixed list
    losses        every loss, as named terms; a new term goes there
    model         the learned model of the plant, and imagined rollouts
    actor         the deployed controller, and the explorer that plays the training trials
    integral      integral action, for `--track`
    trials        playing trials, storing them, and replaying them as training batches
    constraints   the multipliers by which it learns to keep a `--limit`
    calibration   honest intervals for the estimate, and the threshold of `unfamiliar`
    estimator     from the steps so far to a posterior over the conditions
    networks      the standardized inputs, the policies and the critics
    tuning        every tuning constant, with its reason

Checkpoints are keyed by the field names of `state.State` and of all that it holds. Renaming
one needs a migration in `runs/storage/checkpoint.py`.
"""
