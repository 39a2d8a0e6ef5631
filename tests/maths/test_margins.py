import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quickstudy.core.limits import Limit

VALUES = np.array([[0, 0.5], [0.5, -2], [3, 0], [np.nan, 0], [-np.inf, 0]], np.float32)


@pytest.mark.parametrize(
    ("text", "margins", "holds"),
    [
        ("obs[0]<=0.5", [0.5, 0, -2.5, np.nan, np.inf], [1, 1, 0, 0, 1]),
        ("obs[0]<0.5", [0.5, 0, -2.5, np.nan, np.inf], [1, 0, 0, 0, 1]),
        ("action>=0", [0, -2, 0, np.nan, -np.inf], [1, 0, 1, 0, 0]),
        ("info.x[1]>0", [0.5, -2, 0, 0, 0], [1, 0, 0, 0, 0]),
    ],
)
def test_a_limit_holds_where_its_margin_is_positive(text, margins, holds):
    limit = Limit.parse(text)
    for run in (lambda f: f(VALUES), lambda f: jax.jit(f)(VALUES)):
        np.testing.assert_array_equal(run(limit.margin), margins)
        np.testing.assert_array_equal(run(limit.holds), holds)


def test_the_margins_gradient_leads_away_from_the_worst_entry():
    assert jax.grad(Limit.parse("obs<=1").margin)(jnp.array([0.0, 3.0])).tolist() == [0, -1]
