"""The binary formats. Minari's fixtures come from the real package; the others are synthetic."""

import contextlib
import gzip
import io
import pickle
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from demo_files import assert_episodes, episodes, flat, write_hdf5
from gymnasium import spaces
from helpers import REPOSITORY
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import quickstudy as qs
from quickstudy.core.spaces import describe_space
from quickstudy.extras.demos import episodes as guards
from quickstudy.extras.demos.episodes import Demonstrations
from quickstudy.extras.demos.fitting import fitted_episodes, fitted_steps, raw_observations
from quickstudy.extras.demos.reading import read_demonstrations
from quickstudy.extras.demos.recording import writer_for

EXPECTED = episodes()
FLAT = flat(EXPECTED)
MIXED = spaces.Dict(
    [
        ("speed", spaces.Box(-1, 1, (2, 2))),
        ("gear", spaces.Discrete(3, start=-1)),
        ("more", spaces.Tuple((spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)))),
    ]
)


def read(path, format, **options):
    found = read_demonstrations(path, **options)
    assert found.format == format
    return found.episodes


def npz(**arrays):
    with open("demos", "wb") as file:  # noqa: PTH123
        np.savez(file, **arrays)
    return "demos"


def test_imitation_npz_is_read_without_its_pickled_infos():
    file = npz(
        obs=np.concatenate([each.observations for each in EXPECTED]),
        acts=FLAT["actions"],
        rews=FLAT["rewards"],
        indices=[3, 7],
        terminal=[True] * 3,
        infos=np.array([{}] * 9),
    )
    found = read(file, "imitation")
    assert_episodes(found, EXPECTED)
    assert {each.terminated for each in found} == {None}


def test_stable_baselines_npz_is_checked_by_its_returns():
    arrays = {
        "obs": FLAT["observations"],
        "actions": FLAT["actions"],
        "rewards": FLAT["rewards"][:, None],
    }
    arrays["episode_returns"] = [each.rewards.sum() for each in EXPECTED]
    ends = FLAT["terminals"] | FLAT["timeouts"]
    found = read(npz(**arrays, episode_starts=np.roll(ends, 1)), "stable-baselines")
    assert_episodes(found, EXPECTED, last=False)
    with pytest.raises(qs.InputError, match="episode_returns"):
        qs.read_episodes(npz(**arrays, episode_starts=ends))


def test_stacked_episodes_are_read_but_not_stacked_environments():
    even = episodes((4, 4))
    obs, acs, rews, _ = map(np.array, zip(*even, strict=True))
    found = read(npz(obs=obs[:, :-1], acs=acs, rews=rews, ep_rets=rews.sum(1)), "baselines")
    assert_episodes(found, even, last=False)
    assert_episodes(read(npz(obs=obs, actions=acs, rewards=rews), "npz"), even)
    with pytest.raises(qs.InputError, match="two leading axes"):
        qs.read_episodes(npz(obs=obs[:, :-1], actions=acs, dones=np.eye(2, 4)))


@pytest.mark.parametrize(
    ("key", "row"),
    [("dones", [1, 0]), ("episode_starts", [0, 1]), ("step", [3, 3]), ("env_id", [0, 1])],
)
def test_steps_of_two_environments_are_not_taken_for_episodes(key, row):
    arrays = {"obs": np.zeros((4, 2, 3)), "actions": np.zeros((4, 2)), key: np.zeros((4, 2))}
    arrays[key][2] = row
    with pytest.raises(qs.InputError, match="two leading axes"):
        qs.read_episodes(npz(**arrays))


@pytest.mark.filterwarnings("error")
def test_stacked_episodes_that_no_flag_ends_come_with_a_warning():
    arrays = {"obs": np.zeros((4, 2, 3)), "actions": np.zeros((4, 2))}
    assert len(qs.read_episodes(npz(**arrays, dones=[[0, 1]] * 4))) == 4
    with pytest.warns(qs.QuickstudyWarning, match=r"\[steps, environments\]"):
        qs.read_episodes(npz(**arrays, dones=[[0, 0]] * 3 + [[0, 1]]))
    assert len(qs.read_episodes(npz(**arrays), columns={"episode": "none"})) == 4


def test_episodes_padded_with_zeros_are_refused():
    obs, actions = np.full((3, 6, 2), 0.5), np.ones((3, 5, 1))
    assert len(qs.read_episodes(npz(obs=obs, actions=actions))) == 3
    obs[1, 3:] = actions[1, 2:] = 0
    with pytest.raises(qs.InputError, match="without padding"):
        qs.read_episodes(npz(obs=obs, actions=actions))


def test_the_order_of_an_hdf5_groups_members_must_be_chosen():
    arrays = {key: FLAT[key] for key in ("rewards", "terminals", "timeouts")}
    for key in ("observations", "actions"):
        arrays |= {f"{key}/z": FLAT[key][:, :1], f"{key}/a": FLAT[key][:, 1:]}
    both = [describe_space(spaces.Box(-np.inf, np.inf, (n,))) for n in (11, 2)]
    with pytest.raises(qs.InputError, match="--columns action=KEY,KEY"):
        qs.read_episodes(write_hdf5("a", arrays))
    columns = {"action": "actions/z,actions/a"}
    with pytest.raises(qs.InputError, match="--columns obs=KEY,KEY"):
        fitted_episodes(read_demonstrations("a", columns), *both)
    found = read_demonstrations("a", columns | {"obs": "observations/z,observations/a"})
    assert_episodes(fitted_episodes(found, *both), EXPECTED, last=False)


def test_d4rl():
    arrays = {**FLAT, "metadata/algorithm": "SAC", "infos/qpos": np.zeros((9, 2))}
    assert_episodes(read(write_hdf5("a", arrays), "d4rl"), EXPECTED, endings=True)
    chunks = {f"virtual/{k}/{key}": x[k : k + 5] for key, x in FLAT.items() for k in (0, 5)}
    assert_episodes(read(write_hdf5("a", chunks), "d4rl"), EXPECTED, endings=True)

    del arrays["timeouts"]
    assert_episodes(read(write_hdf5("a", arrays), "d4rl", horizon=4), EXPECTED, endings=True)
    with pytest.warns(qs.QuickstudyWarning, match="time limits"):
        assert len(read("a", "d4rl")) == 2

    maze = {**FLAT, "terminals": np.isin(np.arange(9), [3, 4, 5]), "timeouts": np.arange(9) == 6}
    with pytest.warns(qs.QuickstudyWarning, match="come in runs"):
        assert [len(x.actions) for x in read(write_hdf5("a", maze), "d4rl")] == [7, 2]


def test_robomimic_needs_its_keys_chosen_and_ignores_dones():
    arrays = {}
    for number, each in zip((1, 2, 10), EXPECTED, strict=True):
        own = {
            "actions": each.actions,
            "rewards": each.rewards,
            "dones": np.ones(len(each.actions)),
        }
        for name, rows in (("obs", each.observations[:-1]), ("next_obs", each.observations[1:])):
            own |= {f"{name}/robot0_pos": rows[:, :3], f"{name}/object": rows[:, 3:]}
        arrays |= {f"data/demo_{number}/{key}": x for key, x in own.items()}
    both = [describe_space(spaces.Box(-np.inf, np.inf, (n,))) for n in (11, 2)]
    chosen = read_demonstrations(write_hdf5("a", arrays), {"obs": "robot0_pos,object"})
    assert chosen.format == "robomimic"
    assert_episodes(fitted_episodes(chosen, *both), EXPECTED)
    with pytest.raises(qs.InputError, match="Choose them, in order"):
        fitted_episodes(read_demonstrations("a"), *both)
    with pytest.raises(qs.InputError, match="fixes what --columns reward"):
        qs.read_episodes("a", columns={"reward": "dones"})
    with pytest.raises(qs.InputError, match="Extract"):
        qs.read_episodes(write_hdf5("a", {k: x for k, x in arrays.items() if "obs/" not in k}))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari(storage, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").absolute()))
    picture = np.full((32, 32, 3), 90, np.uint8)
    parts = (spaces.Box(0, 255, picture.shape, np.uint8), spaces.Box(-9, 9, (11,), np.float64))
    buffers, expected = [], episodes([2] * 11)
    for each in expected:
        pair = (np.stack([picture] * 3), each.observations)
        ends = [[False, each.terminated], [False, not each.terminated]]
        buffers.append(
            EpisodeBuffer(None, None, None, {"a": pair}, each.actions, each.rewards, *ends)
        )
    observation, action = spaces.Dict(a=spaces.Tuple(parts)), spaces.Box(-9, 9, (2,), np.float64)
    minari.create_dataset_from_buffers(
        "demos-v0", buffers, observation_space=observation, action_space=action, data_format=storage
    )
    found = read("root/demos-v0", "minari")
    plain = [each._replace(observations=each.observations["a/1"]) for each in found]
    assert_episodes(plain, expected, endings=True)
    np.testing.assert_allclose(found[3].observations["a/0"][1], picture, atol=2)
    with pytest.raises(qs.InputError, match="fixes what --columns action"):
        qs.read_episodes("root/demos-v0", columns={"action": "rewards"})


def test_imitations_arrow_folder_and_its_size_before_unpacking(monkeypatch):
    rows = [{"obs": x[0].tolist(), "acts": x[1].tolist(), "rews": x[2].tolist()} for x in EXPECTED]
    table = pa.Table.from_pylist([row | {"infos": " " * 100_000} for row in rows])
    Path("state.json").write_text("{}")
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream("data-00000-of-00001.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    assert_episodes(read(".", "imitation"), EXPECTED)
    with pytest.raises(qs.InputError, match="fixes what --columns obs"):
        qs.read_episodes(".", columns={"obs": "acts"})
    monkeypatch.setattr(guards, "LARGEST_BYTES", 100_000)
    with pytest.raises(qs.InputError, match="once unpacked"):
        qs.read_episodes(".")


def huge_npz():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile("demos", "w") as archive:
        for name in ("obs", "actions"):
            archive.writestr(f"{name}.npy", header.getvalue())


def hdf5_with(add):
    write_hdf5("other", FLAT)
    with h5py.File(write_hdf5("demos", FLAT), "a") as file:
        add(file)


def add_virtual(file):
    layout = h5py.VirtualLayout((9,), "f8")
    layout[:] = h5py.VirtualSource("other", "rewards", (9,))
    file.create_virtual_dataset("x", layout)


def written(content):
    return lambda: Path("demos").write_bytes(content)


def cut(write):
    write()
    Path("demos").write_bytes(Path("demos").read_bytes()[:-200])


NAMED = {
    "is a pickle": written(pickle.dumps(FLAT)),
    "holds arr_0 as a pickle": lambda: npz(arr_0=FLAT),
    "Git LFS pointer": written(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "is compressed": written(gzip.compress(b"obs,action\n")),
    "is empty": written(b""),
    "No such file": lambda: None,
    "truncated or damaged npz": lambda: cut(lambda: npz(**FLAT)),
    "truncated or damaged HDF5": lambda: cut(lambda: write_hdf5("demos", FLAT)),
    "row 0 of rewards is NaN": lambda: npz(**FLAT | {"rewards": FLAT["rewards"] * np.nan}),
    "but 7 observations": lambda: npz(**FLAT | {"observations": np.zeros((7, 11))}),
    r"timeouts of shape \(5,\)": lambda: write_hdf5(
        "demos", FLAT | {"terminals": np.arange(9) < 4, "timeouts": np.ones(5)}
    ),
    "paths of images": lambda: npz(obs=["a.png"], actions=[1], dones=[1]),
    "newer quickstudy": lambda: npz(**FLAT, quickstudy_format=2),
    "7,450.6 GiB": huge_npz,
    "931.3 GiB": lambda: hdf5_with(lambda x: x.create_dataset("x", (10**12,), "u1", chunks=True)),
    "links 'a/b' to another": lambda: hdf5_with(
        lambda x: x.update({"a/b": h5py.ExternalLink("other", "rewards")})
    ),
    "links 'x' to another": lambda: hdf5_with(add_virtual),
    "links 'y' to another": lambda: hdf5_with(
        lambda x: x.create_dataset("y", (4,), "u1", external="other")
    ),
}


@pytest.mark.parametrize("verdict", NAMED)
def test_what_is_not_demonstrations_is_named(verdict):
    NAMED[verdict]()
    with pytest.raises(qs.InputError, match=verdict):
        qs.read_episodes("demos")


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    write_hdf5("demos", FLAT)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(qs.InputError, match=r'pip install "\.\[demos\]"'):
        qs.read_episodes("demos")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(st.floats(0, 1), st.integers(1, 255))
def test_a_damaged_npz_is_refused_or_gives_the_same_steps(place, change):
    content = bytearray(Path(npz(**FLAT)).read_bytes())
    content[int(place * (len(content) - 1))] ^= change
    Path("demos").write_bytes(content)
    with contextlib.suppress(qs.InputError):
        found = qs.read_episodes("demos")
        np.testing.assert_array_equal(np.concatenate([x.actions for x in found]), FLAT["actions"])


@pytest.mark.parametrize("out", ["a.npz", "a.csv", "a.tsv", "a-v0"])
@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (MIXED, spaces.MultiDiscrete([3, 2], start=[5, 0])),
        (spaces.Discrete(4), spaces.Discrete(2, start=1)),
        (spaces.Box(0, 255, (32, 32), np.uint8), spaces.Box(2, 10, (2,))),
    ],
    ids=["mixed", "discrete", "image"],
)
def test_what_is_written_is_what_a_policy_saw_and_did(out, observation, action):
    spec = qs.Spec(describe_space(observation), describe_space(action), 9)
    observation.seed(0)
    action.seed(0)
    seen = [
        np.stack([spec.observation.flatten(observation.sample()) for _ in range(n)]) for n in (4, 2)
    ]
    played = [
        qs.Episode(
            raw_observations(spec.observation, x),
            np.array([action.sample() for _ in x[1:]]),
            np.arange(len(x) - 1.0),
            len(x) == 2,
        )
        for x in seen
    ]
    writer_for(Path(out))(Path(out), played, spec)
    found = fitted_episodes(read_demonstrations(out), spec.observation, spec.action)
    for got, obs, episode in zip(found, seen, played, strict=True):
        np.testing.assert_array_equal(got.observations, obs)
        np.testing.assert_allclose(spec.action.legal(got.actions), episode.actions, rtol=1e-6)
        assert got.terminated is episode.terminated and (got.rewards == episode.rewards).all()
    if out == "a-v0":
        dataset = minari.MinariDataset("a-v0/data")
        assert (dataset.total_steps, dataset.observation_space) == (4, observation)
        np.testing.assert_array_equal(dataset[1].actions, played[1].actions)


@pytest.mark.parametrize("name", ["demos.npz", "demos.csv", "demos-v0"])
def test_recordings_of_format_1_open_and_follow_the_dynamics(name):
    """An action that is off by one step, or two episodes joined, would break this."""
    found = qs.read_episodes(REPOSITORY / "tests" / "samples" / "format-1" / name)
    env = gym.make("Pendulum-v1").unwrapped
    assert [len(each.actions) for each in found] == [5, 5]
    for observations, actions, rewards, terminated in found:
        assert terminated is False
        for t, (cos, sin, speed) in enumerate(observations[:-1]):
            env.state = np.array([np.arctan2(sin, cos), speed])
            obs, reward, *_ = env.step(np.atleast_1d(actions[t]))
            np.testing.assert_allclose(
                [*obs, reward], [*observations[t + 1], rewards[t]], atol=1e-4
            )


@pytest.mark.parametrize(
    ("obs", "action", "message"),
    [
        (np.zeros((2, 3)), [0, 1], "observations have width 3, and the environment's 6"),
        (np.zeros((2, 3, 2)), [0, 1], r"shape \(3, 2\)"),
        (np.zeros((2, 6)), [0, 2], "episode 0, step 1: the action 2 is not in"),
        (np.zeros((2, 6)), [0.5, 1], "step 0: the action 0.5"),
        (np.zeros((2, 6)), np.eye(2), "actions have width 2"),
    ],
)
def test_episodes_must_fit_the_spaces(obs, action, message):
    found = Demonstrations("file", "", [qs.Episode(obs, np.array(action))])
    with pytest.raises(qs.InputError, match=message):
        fitted_steps(found, *map(describe_space, (spaces.Box(0, 1, (2, 3)), spaces.Discrete(2))))
