"""`belief`'s tuning constants. What users may set is in `options.Options`."""

from typing import NamedTuple


class Defaults(NamedTuple):
    """Beside a model, which gives the precision, the critics are free to look far and to move."""

    updates_per_step: float
    estimator_width: int
    channels: int  # of evidence
    windows: int  # of consecutive steps, in an update of the estimator
    jump_period: int  # one in so many trials teaches the estimator a jump; 0 is none
    max_gamma: float  # distant rewards are mostly noise, but a gait needs them
    target_steps: int  # of real rewards in the critics' target
    # SAC's temperature has a floor, since saturated actions can meet the entropy target alone.
    min_temperature: float
    # The cost of moving the action scales with the temperature, down to this. Without a floor an
    # actuator can chatter, and with one no gait is learned.
    min_smoothing_scale: float
    # The quantile of the rewards' distances from zero that sets their unit. It ignores the rare
    # runaway. A low one follows the error at rest down, and the model's policy then gets too sharp.
    reward_size_quantile: float


class Tuning(NamedTuple):
    # THE DEPLOYED CONTROLLER. Stored runs do not record these, so a change alters how they act.

    # Weights of the newest step in the moving averages of past actions. Behind dead time, the slow
    # averages hold the actions that have yet to take effect.
    action_filter_rates: tuple[float, ...] = (1, 0.4, 0.12)
    # The same for the observation's change. The slow averages filter sensor noise. The last is part
    # of the long history, which a model needs.
    change_filter_rates: tuple[float, ...] = (1, 0.25, 0.08)
    # The long history also has so many earlier actions, one by one, to place a dead time exactly.
    delayed_actions: int = 4
    # A change is clipped to so many standard deviations, so that one absurd reading soon fades.
    change_clip: float = 10
    # A reading so many standard deviations out is a sensor fault. As evidence, it would take
    # thousands of steps to forget.
    outlier_distance: float = 100
    # Longer observations are not whitened, since the cost grows with the cube of their size.
    max_whitened_size: int = 128
    # The largest forgetting rates of the first and the last evidence channel. Forgetting keeps
    # the sums bounded for ever, and lets them follow a plant that changes.
    forgetting_rates: tuple[float, float] = (0.2, 0.002)
    # The evidence weight at which a channel forgets at half its largest rate. A plant at rest gives
    # no evidence, so what is known of it is kept.
    half_forgetting_weight: float = 0.3
    # The dead zone is applied every two horizons, and never more often than this: no training
    # trial is longer, so training never meets it.
    min_dead_zone_steps: int = 80
    # Evidence passes the dead zone if it moved a mean by so many standard deviations, or a choice's
    # probability by so much. Smaller moves at rest are drift.
    dead_zone_stds: float = 2
    dead_zone_probability: float = 0.2
    # The weight of the newest step in the running prediction error, so that no single noisy step
    # raises `unfamiliar`.
    surprise_rate: float = 0.15
    # The predictor sees estimates clipped to so many prior standard deviations. Otherwise it could
    # explain an unfamiliar plant by conditions that training never met.
    familiar_stds: float = 2.5
    # The weight of the newest step in the averages that show a small, lasting error and a frozen
    # sensor. A reading that repeats counts by how far it should have moved, less this allowance.
    drift_rate: float = 0.1
    frozen_allowance: float = 0.05
    # While the plant is unfamiliar, the evidence shrinks by this share a step. The estimate then
    # widens, and follows a condition that has jumped.
    doubt_rate: float = 0.2
    # Integral action: its gain is this over the horizon, up to the second number. The error is
    # filtered at this rate, and counts half if it changes by this share of itself.
    integral_gains: tuple[float, float] = (6, 0.05)
    error_filter_rate: float = 0.2
    steady_share: float = 0.25
    # Bounds on the error that it takes in, so that no transient winds it up, and on its shift of
    # the set-point. Both are in standard deviations of the tracked column.
    largest_error: float = 0.03
    largest_shift: float = 0.5
    # An applied action that is further from the policy's shows that something else is in control.
    override_distance: float = 0.04
    # The size of the learned code that stands in for a task that is no vector of numbers.
    latent_size: int = 8
    # Up to this horizon a trial has several episodes. Longer trials would show too few tasks.
    max_repeated_horizon: int = 100

    # THE DEFAULTS. They differ between a run that has a model and one that has the critics alone.

    with_model: Defaults = Defaults(0.2, 40, 16, 16, 4, 0.99, 3, 0.0003, 0, 0.85)
    without_model: Defaults = Defaults(1.0, 64, 32, 24, 0, 0.97, 1, 0.002, 0.02, 0.6)
    # With a model, the updates for each step rise until a budget of steps gives about so many. They
    # also rise until they take as long as the simulator, if one takes so many seconds. Each rule
    # has a ceiling, as the same few steps soon teach nothing more.
    least_updates: int = 24_000
    max_budget_ratio: float = 0.8
    update_seconds: float = 7e-4
    max_cost_ratio: float = 1.6

    # CHOOSING THE ROUTE

    # By default a longer observation gets no model, whose cost grows with the square of its size.
    max_modelled_size: int = 64
    # The critics begin to learn after so many updates, by which the model has done most of its
    # work. The first match waits for as many again.
    challenge_updates: int = 4800
    # The two policies are then compared on at least so many new tasks. The lead can change hands
    # after the second number, since with long trials a whole match takes many iterations.
    match_tasks: int = 16
    min_match_tasks: int = 6
    # For each step of a match there are so many of training, so matches take about a fifth.
    steps_per_match_step: int = 4
    # The model stops learning once the critics' policy has won so many matches in a row.
    decisive_wins: int = 2

    # TRIALS

    # The first iteration plays so many more iterations' worth of random actions, to set the scales.
    warm_up_iterations: int = 2
    # Short episodes are repeated until a trial has so many steps in which to find its task out.
    min_trial_steps: int = 40
    # The estimator needs many tasks, and a task mostly shows in a trial's first steps. So a third
    # of the steps go to trials that are cut at horizon / divisor, but not below the minimum.
    short_trial_divisor: int = 8
    min_short_trial_steps: int = 20

    # EXPLORATION

    # The share of trials that take the likeliest action, so that training also meets a plant at
    # rest in the wrong place.
    greedy_share: float = 0.5
    # The share that are greedy and also have no belief noise. They are exactly like deployment.
    noise_free_share: float = 0.25
    # Noise on the belief, in prior standard deviations. Without it the actions would give the task
    # away, and the estimator would learn to read them and confirm its own guess.
    belief_noise: float = 0.3
    # The chance per step of redrawing that noise. Greedy trials hold it longer, to come to rest.
    belief_noise_redraw: float = 0.1
    greedy_belief_noise_redraw: float = 0.03
    # The same for the warm-up's random action. White noise would hardly move a slow plant.
    random_action_redraw: float = 0.3
    # The model's policy explores by adding such an action, with a log-uniform size for each trial.
    # Large sizes show the plant's response, and small ones show it near where it will be held.
    action_noise_range: tuple[float, float] = (0.01, 0.7)

    # STARTING FROM A BASELINE

    # If the spread of the baseline's actions is below this, the action's scale shrinks with it.
    full_noise_spread: float = 0.3
    # The model then knows little of other actions. So an imagined one has a cost once it is so many
    # scales from the recorded one, and the critics' policy spans only so many scales either way.
    trusted_distance: float = 0.5
    straying_cost: float = 1
    critic_reach: float = 3
    # The updates in which the policy copies the baseline.
    copy_updates: int = 2000
    # A control that begins from `belief` first takes up to so many updates on its replay.
    control_updates: int = 2400

    # LIMITS

    # As the pressure on a limit goes from 0 to 1, the price of a shortfall and the margin that is
    # asked for grow between these. Margins are in their standard deviations.
    prices: tuple[float, float] = (20, 2000)
    rooms: tuple[float, float] = (0.01, 0.15)
    # At full pressure, this share of the updates is on steps that come near the limit.
    focus: float = 0.5
    # The pressure starts past half-way, since breaches are too rare to raise it quickly. Much more
    # costs a short run its precision. It rises by so much for each trial that breaks the limit, and
    # balances at this share of --risk: a proof of that risk needs a controller well inside it.
    first_pressure: float = 0.6
    pressure_rate: float = 0.04
    aimed_risk_share: float = 0.4

    # UPDATES

    # Replayed beliefs go stale as the estimator learns, so they are recomputed this often.
    updates_per_round: int = 400
    # With a model, a round replays at most so many steps, unless trials are long. A trial's chance
    # grows with this power of its number, as the model matters most where the policy now goes.
    model_rows: int = 12_000
    recency: float = 2
    # Updates in one compiled call. Between calls, training can be interrupted.
    updates_per_call: int = 25
    # Polyak rate of the deployed networks. An average of the trained weights is steadier.
    average_rate: float = 0.01
    # Polyak rate of the target critics, which keep the Bellman target from chasing itself.
    target_rate: float = 0.04
    # Bounds of the noise on θ and the belief, which is about the distance between two tasks. Among
    # few tasks θ identifies the trial, and the critics would memorize trials.
    task_noise_range: tuple[float, float] = (0.03, 0.3)

    # THE MODEL AND ITS POLICY

    # For each update that is owed, so many of the model and of its policy.
    model_updates: float = 1.5
    imagined_updates: float = 0.15
    model_width: int = 64
    # The policy's widths, as a share of --hidden-sizes. An exact gradient suits a small network.
    policy_width_share: float = 0.375
    # Both learn at this multiple of the learning rate. After so many of the policy's updates that
    # falls with their square root, down to the floor. At a constant rate neither gets precise.
    model_rate_factor: float = 1.5
    full_rate_updates: int = 600
    min_rate_share: float = 0.1
    # Polyak rates of the model that is imagined with, and of the policy that acts.
    model_average_rate: float = 0.03
    imagined_average_rate: float = 0.05
    # The model learns a reward's logarithm beyond so many typical rewards, or runaways would
    # take all of its precision.
    reward_knee: float = 3
    # With a list of tasks, each input of the reward's network costs this times its weights' norm
    # (a group lasso). Otherwise it tells the tasks apart by inputs that do not matter.
    input_lasso: float = 0.01
    # The weight of predicting terminations, which are rare.
    termination_weight: float = 3
    # An imagined rollout has so many steps, unless --gamma gives another look-ahead.
    rollout_steps: int = 32
    max_rollout_steps: int = 256
    # The rollouts in an update, as a share of --batch-size.
    rollout_share: float = 0.375
    # Going back through a rollout, the gradient shrinks by e to this power in all. At each step it
    # is clipped to so many times the batch's geometric mean, or unstable rollouts would own it.
    gradient_decay: float = 0.64
    gradient_clip: float = 3
    # A rollout whose steps cost so many typical rewards has half the weight. Otherwise the clip
    # would cut a costly rollout's gradient at every step, and leave the policy short-sighted there.
    half_weight_stakes: float = 3
    # A saturated action passes on this share of a gradient that leads back from its limit.
    saturated_slope: float = 0.3
    # The cost of asking for an action far beyond its limit, from where it could not come back.
    windup_cost: float = 0.02
    # The cost of moving the action, in typical rewards, for each unit of --smoothness.
    movement_cost: float = 0.14
    # That cost's corner is rounded below the first size of move, and it flattens above the second.
    small_move: float = 0.004
    large_move: float = 0.05
    # Imagined beliefs are wrong by this share of their spread, and imagined actions by this much.
    # The policy must not count on either being exact.
    imagined_belief_noise: float = 0.3
    imagined_action_noise: float = 0.01
    # With --track, the imagined plant gets each action a step late in this share of the rollouts.
    # The best return alone leaves no margin: one step of delay could lose the plant.
    late_share: float = 1 / 3

    # THE CRITICS AND THEIR POLICY

    # The default γ is 1 − 2/horizon, and at least this.
    min_gamma: float = 0.9
    # SAC's temperature is tuned from this value.
    initial_temperature: float = 0.05
    # The target entropy of discrete actions, as a share of the most that the allowed ones can have.
    discrete_entropy_share: float = 0.3
    # Entropy pushes actions off their limits. Early on that keeps the policy from sticking at one.
    # Later it only keeps a valve from opening fully, so after so many updates its weight decays.
    saturation_cost_updates: int = 6000
    min_saturation_cost: float = 0.2
    # Beyond this error the critic's loss is linear (Huber), so that outliers cannot dominate.
    huber_threshold: float = 10

    # THE UNITS OF REWARD. A plant that runs away costs thousands of times what a good controller
    # has left to gain, so the units follow the latest trials as those improve.

    # Zero is this quantile of the rewards, so values are small where the policy must be precise.
    reward_zero_quantile: float = 0.9
    # The unit is set so that a typical distance from zero, paid at every step, has this value.
    typical_value: float = 4
    # How far zero and the unit move in an iteration: slowly, so that the critics can follow.
    reward_zero_rate: float = 0.1
    reward_size_rate: float = 0.15
    # The unit's floor, as a share of the first. Below it exploring costs many units, and learning
    # cycles.
    min_reward_size_share: float = 0.03

    # THE ESTIMATOR

    # An update takes windows of so many consecutive steps, so the gradient runs through the sums.
    window_steps: int = 32
    # Its batch is large, so it takes one update for so many of the policy's.
    updates_per_estimator_update: int = 4
    # Simulate rest: in half the windows, stretch the first steps' evidence over a log-uniform
    # number of steps. A real plant rests far longer than a trial, and that is no new evidence.
    rest_source_steps: int = 6
    rest_steps_range: tuple[int, int] = (10, 1500)
    # Its learning rate as a multiple of the policy's, up to so many inputs (about ten numbers of
    # observation and action), and lower beyond. Adam moves all weights alike, which would kill a
    # ReLU unit that has many.
    estimator_rate_factor: float = 2
    full_rate_inputs: int = 48
    # The weight of the KL from the prior, which keeps a learned code at unit scale.
    latent_kl_weight: float = 0.003
    # A channel whose mean evidence weight falls below this is pushed open. With no weight it would
    # get no gradient, and stay shut for ever.
    min_evidence_weight: float = 0.03

    # NUMBERS THAT ONLY THE REWARD SHOWS

    # So many candidates fill a box of so many standard deviations either way. Among more numbers
    # than this they would lie too far apart.
    candidates: int = 256
    candidate_stds: float = 2
    max_candidate_numbers: int = 3
    # A candidate's weight is its summed absolute error to minus this power: the likelihood of so
    # many steps, under Laplace noise of unknown size. It is sure early, so the policy tries the
    # best candidate and the reward there tests it. A cautious mean would rest between candidates.
    misfit_power: float = 30
    # The share of those sums that a step erases, which keeps them bounded.
    misfit_forgetting: float = 0.005

    # CALIBRATION

    # Only the latest trials count, since the estimator goes on learning.
    calibration_trials: int = 64
    # Where in a trial the estimate is checked, since it must be honest both early and late.
    calibration_times: tuple[float, ...] = (0.1, 0.4, 0.7, 1)
    # Noise-free trials count so many times. They are few, and they are like deployment.
    noise_free_weight: int = 3
    # `unfamiliar` is raised above this quantile of the trials' peak surprise, times the margin,
    # so that a plant in range seldom raises it.
    surprise_quantile: float = 0.97
    surprise_margin: float = 1.1
    # The floor under the threshold of each kind of surprise: size, drift, and a frozen sensor.
    least_surprises: tuple[float, ...] = (1, 0.8, 1)


TUNING = Tuning()
