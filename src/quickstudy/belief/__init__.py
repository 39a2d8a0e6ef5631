"""The default learner: it estimates the plant's conditions, and acts on that estimate.

Start at `algorithm`. Each module imports only those below it.

    algorithm     the options, the state, and one iteration of playing and learning
    contest       the choice between the two routes by which the policy can learn
    model_route   the updates of the model, and of the policy that follows its gradient
    critic_route  the updates of SAC
    estimation    the updates of the estimator
    settings      what those three are given
    losses        every loss, as named terms; a new term goes there
    model         the learned model of the plant, and imagined rollouts
    actor         the deployed controller, and the explorer that plays the training trials
    trials        playing trials, storing them, and replaying them as training batches
    calibration   honest intervals for the estimate, and the threshold of `unfamiliar`
    estimator     from the steps so far to a posterior over the conditions
    networks      the standardized inputs, the policies and the critics
    tuning        every tuning constant, with its reason

Checkpoints are keyed by the field names of `algorithm.State` and of all that it holds. Renaming
one needs a migration in `runs/storage/checkpoint.py`.
"""
