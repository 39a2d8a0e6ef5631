"""Gymnasium-Robotics, which shares Meta-World's environment."""

FETCH = "gymnasium_robotics:FetchReach-v4"


def test_hindsight_learns_fetch_reach(cli):
    result = cli("train sac", FETCH, "--her --steps 5000 --json")
    assert result.json["curve"][0]["success"]["mean"] > 0.5  # random play: under 0.2
    assert "does not give the rewards" not in result.err
