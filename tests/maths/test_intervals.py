import numpy as np
import pytest
from scipy import stats

from quickstudy.core.intervals import Estimate, figure
from quickstudy.proof.wording import adaptation_words


def coverage(interval, draw, truth, repeats=400):
    rng = np.random.default_rng(0)
    found = [interval(draw(rng)) for _ in range(repeats)]
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize("tasks", [5, 20])
def test_skewed_costs_are_covered_and_stay_negative(tasks):
    def draw(rng):
        return -rng.exponential(size=(tasks, 1))

    assert coverage(Estimate.of_returns, draw, -1, 200) > (0.85 if tasks == 5 else 0.9)
    runaway = np.append(-np.ones(tasks - 1), -900)[:, None]
    assert Estimate.of(runaway).high > 0 >= Estimate.of_returns(runaway).high


@pytest.mark.parametrize(("share", "alike"), [(0.02, False), (0.5, False), (0.3, True)])
def test_shares_are_covered_whether_or_not_a_tasks_episodes_agree(share, alike):
    def draw(rng):
        return np.broadcast_to(rng.random((20, 1 if alike else 5)) < share, (20, 5))

    assert coverage(Estimate.of_shares, draw, share) > 0.91


def test_a_share_of_none_has_wilsons_interval():
    found = Estimate.of_shares(np.zeros((20, 1), bool))
    assert (found.low, found.high) == pytest.approx((0, 1.96**2 / (20 + 1.96**2)), abs=1e-4)
    assert Estimate.of_shares(np.ones((20, 10), bool)).low == pytest.approx(1 - found.high)


def test_a_difference_of_seeds_has_welchs_interval():
    ours, theirs = [1.0, 2.5, 3.0], [0.1, 0.2, -0.4]
    wanted = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    found = Estimate.of_difference(ours, theirs)
    assert (found.low, found.high) == pytest.approx(wanted)


def test_small_figures_show():
    assert str(Estimate(1e-6, 5e-7, 1.5e-6, 0, 0, 0)) == "1e-06 (5e-07 to 1.5e-06)"
    assert [*map(figure, (-0.0, -12.345, 0.0123))] == ["0.00", "-12.35", "0.0123"]


@pytest.mark.parametrize(
    ("gain", "swap", "is_trial", "words"),
    [
        (5, 4, False, "It adapts. With"),
        (5, 0, False, "no evidence that it adapts"),
        (0, 4, True, "within its first episode"),
        (-5, 0, False, "the return fell by 5.00 (4.00 to 6.00)"),
        (-5, 4, False, "does better without"),
    ],
)
def test_the_words_follow_the_figures(gain, swap, is_trial, words):
    gain, swap, returns = (Estimate(x, x - 1, x + 1, 1, x, x) for x in (gain, swap, -50))
    assert words in " ".join(adaptation_words(gain, swap, returns, is_trial)[1:])
