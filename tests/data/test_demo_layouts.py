"""A group, a file or a folder for each episode, and RLlib's Parquet. All are synthetic."""

import base64
import pickle
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from demo_files import assert_episodes, episodes, flat, json_lines, write_hdf5

import quickstudy as qs
from quickstudy.extras.demos import episodes as guards
from quickstudy.extras.demos.rllib import Unpacker

pytestmark = pytest.mark.filterwarnings("error::quickstudy.QuickstudyWarning")

EXPECTED = episodes()
NUMBERED = list(zip((2, 9, 10), EXPECTED, strict=True))


def arrays(episode, /, **more):
    return dict(zip(("obs", "actions", "rewards"), episode, strict=False)) | more


def groups(pattern, own=arrays):
    return {f"{pattern.format(n)}/{k}": x for n, each in NUMBERED for k, x in own(each).items()}


@pytest.mark.parametrize(
    "pattern", ["traj_{}", "episode{}", "episode_{}", "ep-{}", "{}", "data/demo_{}", "Hop-v5/t{}"]
)
def test_hdf5_groups_under_any_numbered_name(pattern):
    own = groups(pattern, lambda x: arrays(x, terminated=x.terminated, **{"cam0/rgb": [1]}))
    found = qs.read_episodes(write_hdf5("a", own | {"meta/seed": 1}))
    assert_episodes(found, EXPECTED, endings=True)


def test_a_flag_of_success_does_not_split_a_group():
    own = groups("traj_{}", lambda x: arrays(x, dones=np.arange(len(x.actions)) == 0))
    with pytest.warns(qs.QuickstudyWarning, match="before the last step"):
        assert_episodes(qs.read_episodes(write_hdf5("a", own)), EXPECTED)
    assert_episodes(qs.read_episodes("a", columns={"episode": "none"}), EXPECTED)


def test_a_groups_own_names_are_shown_and_can_be_chosen():
    write_hdf5("a", groups("run{}", lambda x: {"q": x[0], "u": x[1], "r": x[2]}))
    with pytest.raises(qs.InputError, match=r"run2 has no observations.*'q', 'r', 'u'"):
        qs.read_episodes("a")
    found = qs.read_episodes("a", columns={"obs": "q", "action": "u", "reward": "r"})
    assert_episodes(found, EXPECTED)


def test_an_incomplete_group_is_not_passed_over():
    own = groups("traj_{}")
    del own["traj_9/actions"]
    with pytest.raises(qs.InputError, match="traj_9 has no actions"):
        qs.read_episodes(write_hdf5("a", own))


def save(path, **named):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **named)


@pytest.mark.parametrize("pattern", ["ep{}.npz", "episode_{}/data.npz", "only/{}/steps.npz"])
def test_an_npz_for_each_episode(pattern):
    for number, each in NUMBERED:
        save("all/" + pattern.format(number), **arrays(each, episode=number))
    assert_episodes(qs.read_episodes("all"), EXPECTED)
    for number, each in NUMBERED:
        save("all/" + pattern.format(number), **arrays(each, terminated=each.terminated))
    assert_episodes(qs.read_episodes("all"), EXPECTED, endings=True)
    save("all/" + pattern.format(9), obs=EXPECTED[1].observations, rewards=EXPECTED[1].rewards)
    with pytest.raises(qs.InputError, match=r"9.* has no actions"):
        qs.read_episodes("all")


@pytest.mark.parametrize("write", [np.save, np.savez])
def test_a_folder_of_arrays_for_each_episode(write):
    save("all/stats.npz", mean=[0], std=[1])
    for number, each in NUMBERED:
        Path(f"all/episode_{number}").mkdir()
        for key, values in arrays(each).items():
            write(f"all/episode_{number}/{key}", values)
    assert_episodes(qs.read_episodes("all"), EXPECTED)
    Path("all/episode_11").mkdir()
    with pytest.raises(qs.InputError, match="episode_11 has no episode"):
        qs.read_episodes("all")


def test_other_files_are_named_and_other_datasets_are_not_mixed_in():
    save("all/train/stats.npz", mean=[0], std=[1])
    for number, each in NUMBERED:
        save(f"all/train/{number}.npz", **arrays(each))
    with pytest.warns(qs.QuickstudyWarning, match=r"'stats\.npz' is left out"):
        assert_episodes(qs.read_episodes("all"), EXPECTED)
    save("all/test/0.npz", **arrays(EXPECTED[0]))
    with pytest.raises(qs.InputError, match="'test', 'train'"):
        qs.read_episodes("all")


def packed(value, protocol=5):
    content = pa.compress(pickle.dumps(value, protocol), "lz4", asbytes=True)
    return base64.b64encode(content).decode()


def write_parts(rows, size=4):
    for start in range(0, len(rows), size):
        file = Path(f"out/pendulum-v1/run-000001-{start:05}/part.parquet")
        file.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows[start : start + size]), file)
    return "out"


def interleaved_steps(vector):
    return [
        {"eps_id": f"id{9 - number}", "agent_id": None, "obs": vector(x.observations[t])}
        | {"actions": x.actions[t].tolist(), "rewards": x.rewards[t], "action_logp": 0.0}
        | {"new_obs": vector(x.observations[t + 1])}
        | {"terminateds": x.terminated and t + 1 == len(x.actions), "truncateds": False}
        for t in range(4)
        for number, x in enumerate(EXPECTED)
        if t < len(x.actions)
    ]


@pytest.mark.parametrize("vector", [np.ndarray.tolist, packed])
def test_rllibs_rows_of_steps_run_on_across_files(vector):
    rows = interleaved_steps(vector)
    assert_episodes(qs.read_episodes(write_parts(rows)), EXPECTED, endings=True)
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "one")
    assert_episodes(qs.read_episodes("one"), EXPECTED, endings=True)
    Path("one").write_bytes(Path("one").read_bytes()[:-9])
    with pytest.raises(qs.InputError, match="truncated or damaged Parquet"):
        qs.read_episodes("one")
    rows[3]["agent_id"] = "other"
    with pytest.raises(qs.InputError, match="several agents"):
        qs.read_episodes(write_parts(rows))


def test_rllibs_episodes_are_joined_from_their_pieces():
    def piece(number, start, end):
        whole, lookback = EXPECTED[number], min(start, 1)
        state = {"id_": str(number), "t_started": start, "t": end}
        for key, values in zip(("observations", "actions", "rewards"), whole, strict=False):
            steps = list(values[start - lookback : end + (key == "observations")])
            state[key] = {"data": steps, "lookback": lookback, "finalized": False}
        state["is_terminated"] = whole.terminated and end == len(whole.actions)
        return {"item": msgpack.packb(state, default=as_dict)}

    def as_dict(x):
        return {b"nd": True, b"type": "<f8", b"kind": b"", b"shape": x.shape, b"data": x.tobytes()}

    rows = [piece(0, 0, 2), piece(1, 1, 4), piece(1, 0, 1), piece(0, 2, 3), piece(2, 0, 2)]
    assert_episodes(qs.read_episodes(write_parts(rows, 2)), EXPECTED, endings=True)


def test_rllibs_compressed_json_batches():
    whole = flat(EXPECTED)
    batch = {"type": "SampleBatch", "eps_id": [7] * 3 + [5] * 4 + [6] * 2}
    batch |= {"obs": packed(whole["observations"]), "new_obs": packed(whole["next_observations"])}
    Path("a").write_text(json_lines([batch | {key: whole[key] for key in ("actions", "rewards")}]))
    assert_episodes(qs.read_episodes("a"), EXPECTED)


@pytest.mark.parametrize("protocol", [4, 5])
def test_packed_arrays_of_any_layout(protocol):
    grid, unpacker = np.arange(600).reshape(2, 300), Unpacker("file")
    for array in (grid, grid.T, grid[:, ::2], grid.astype(">f4"), grid > 9, np.array(3, "u1")):
        for each in (array, np.asarray(array * False)):
            found = unpacker.array(packed(each, protocol))
            np.testing.assert_array_equal(found, each, strict=True)


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("value", [Touching(), np.array([Touching()])])
def test_a_packed_object_is_refused_and_never_runs(value):
    with pytest.raises(qs.InputError, match=r"output_compress_columns=\[\]"):
        qs.read_episodes(write_parts(interleaved_steps(lambda _: packed(value))))
    assert not Path("ran").exists()


def test_packed_arrays_count_towards_the_limit(monkeypatch):
    write_parts(interleaved_steps(lambda _: packed(np.zeros(10_000))))
    monkeypatch.setattr(guards, "LARGEST_BYTES", 500_000)
    with pytest.raises(qs.InputError, match="once unpacked"):
        qs.read_episodes("out")
