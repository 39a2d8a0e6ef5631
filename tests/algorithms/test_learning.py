"""Each learner learns, judged on held-out tasks."""

import pytest
from simulators import ACTION_SPACES, Guess, Line

import quickstudy as qs


def trained_curve(algorithm, tasks, iterations, **evaluation):
    agent = qs.train(algorithm, tasks, iterations=iterations, workers=0)
    return qs.evaluate(agent, tasks, num_tasks=40, workers=0, **evaluation)


def clearly_above(higher, lower):
    return higher.returns.low > lower.returns.high


@pytest.mark.learns("maml", "meta-sgd")
@pytest.mark.parametrize("algorithm", [qs.MAML, qs.MetaSGD])
def test_meta_training_improves_adaptation_on_navigation(algorithm):
    # At this rate an untrained policy adapts poorly, so the gain has to come from the outer step.
    algorithm = algorithm(inner_lr=0.05, fast_batch_size=10, normalize_observations=False)
    early, late = (trained_curve(algorithm, qs.tasks("navigation"), n).curve for n in (1, 25))
    assert clearly_above(late[1], early[1])
    assert late[1].returns.mean > late[0].returns.mean / 2


@pytest.mark.learns("promp")
def test_promp_improves_adaptation_on_navigation():
    options = {"fast_batch_size": 10, "normalize_observations": False, "activation": "relu"}
    algorithm = qs.ProMP(**options, inner_lr=0.2, gae_lambda=0.9, learning_rate=3e-3, outer_steps=3)
    early, late = (trained_curve(algorithm, qs.tasks("navigation"), n).curve for n in (1, 25))
    assert clearly_above(late[1], early[1])
    assert late[1].returns.mean > late[0].returns.mean / 2


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(
            qs.Reptile(meta_batch_size=4, hidden_sizes=(8,), inner_steps=2, inner_lr=0.3),
            marks=pytest.mark.learns("reptile"),
        ),
        qs.MAML(meta_batch_size=4, hidden_sizes=(8,), first_order=True, inner_lr=0.3, max_kl=0.03),
    ],
    ids=["reptile", "first-order"],
)
def test_first_order_methods_learn_what_tasks_share_and_then_adapt(algorithm):
    tasks = qs.tasks(Line, vary={"goal": qs.uniform(0.3, 1.3)})
    early, late = (trained_curve(algorithm, tasks, n) for n in (1, 30))
    assert clearly_above(late.curve[0], early.curve[0])
    assert late.gain.low > 0


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_every_action_space_is_learned_with_legal_actions_only(kind):
    tasks = qs.tasks(Guess, env_args={"kind": kind}, vary={"side": qs.choice(0, 1)})
    algorithm = qs.MAML(meta_batch_size=8, fast_batch_size=40, hidden_sizes=(8,), inner_lr=0.5)
    result = trained_curve(algorithm, tasks, 15, stages=3, deterministic=True)
    assert result.curve[-1].returns.mean > -0.2  # ignoring the task scores -0.5 at best
    assert not result.held_out


def test_steps_past_the_trained_ones_do_not_overshoot():
    algorithm = qs.MAML(gae_lambda=0.8, fast_batch_size=10, normalize_observations=False)
    _, first, second, third = trained_curve(algorithm, qs.tasks("navigation"), 30, stages=3).curve
    assert second.returns.mean > first.returns.mean
    assert clearly_above(third, first)
