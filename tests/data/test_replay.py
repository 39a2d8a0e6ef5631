"""The replay buffer and its files, with plain lists as the oracle."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, key
from hypothesis import given
from hypothesis import strategies as st
from simulators import Camera

import quickstudy as qs
from quickstudy.core.spaces import Box
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.replay import Replay, row_bytes, rows_between
from quickstudy.runs.storage import checkpoint as replay_files
from quickstudy.runs.storage.checkpoint import ReplayFiles

SPACE, HORIZON, ROWS = Box((2,), (0.0,), (1.0,), "float32"), 7, 5


class Streams:
    """An observation is (episode, step), both unique. Some rows are padding."""

    def __init__(self, lanes, seed):
        self.rng, self.kept = np.random.default_rng(seed), [[] for _ in range(lanes)]
        self.lengths, self.episodes = [HORIZON] * lanes, iter(range(10**6))

    def add_to(self, replay):
        lanes = self.rng.permutation(len(self.kept))[: self.rng.integers(1, len(self.kept) + 1)]
        valid = self.rng.random((len(lanes), ROWS)) < 0.8
        obs, first = np.zeros((*valid.shape, 2), np.float32), np.zeros_like(valid)
        for i, row in np.argwhere(valid):
            lane, kept = lanes[i], self.kept[lanes[i]]
            first[i, row] = self.lengths[lane] == HORIZON or self.rng.random() < 0.2
            self.lengths[lane] = 1 if first[i, row] else self.lengths[lane] + 1
            kept.append((next(self.episodes) if first[i, row] else kept[-1][0], len(kept)))
            obs[i, row] = kept[-1]
        flags = (obs[..., 1] % 2 == 0, obs[..., 1] % 3 == 0, first, valid)
        rollout = qs.Rollout(obs, -obs, obs[..., 1], obs + 0.5, *flags, None, {}, {}, None)
        return replay.added(rollout, lanes)


def held_rows(replay):
    return rows_between(replay.oldest, replay.written)


def contents(replay):
    return replay.store.take(*held_rows(replay))


@given(st.integers(1, 4), st.integers(1, 30), st.integers(0, 1000))
def test_it_holds_the_latest_rows_and_knows_their_episodes(lanes, capacity, seed):
    streams, replay = Streams(lanes, seed), Replay.empty(SPACE, lanes, capacity, ROWS)
    for _ in range(15):
        earlier, replay = replay, streams.add_to(replay)
    for view in (replay, earlier):  # one more collection leaves the earlier one whole
        held = [kept[:n][-capacity:] for kept, n in zip(streams.kept, view.written, strict=True)]
        expected, rows = np.array([row for lane in held for row in lane]), held_rows(view)
        steps = view.transitions(*rows)
        assert_same((steps.obs, steps.final_obs), (expected, expected + 0.5))
        assert_same((steps.action, steps.terminated), (-expected, expected[:, 1] % 2 == 0))
        same_episode = expected[:, None, 0] == expected[None, :, 0]
        bounds = [
            f(np.where(same_episode, expected[:, 1], np.nan), 1) for f in (np.nanmin, np.nanmax)
        ]
        assert_same(list(view.episode_bounds(*rows, HORIZON)), bounds)


def test_every_held_row_is_equally_likely():
    replay = Replay.empty(SPACE, 3, 4, 0)._replace(written=np.array([10, 0, 2]))
    rows = np.stack(replay.uniform_rows(np.random.default_rng(0), 60_000), axis=1)
    found, counts = np.unique(rows, axis=0, return_counts=True)
    assert found.tolist() == [[0, 6], [0, 7], [0, 8], [0, 9], [2, 0], [2, 1]]
    np.testing.assert_allclose(counts, 10_000, rtol=0.04)


@pytest.mark.parametrize("with_vector", [False, True])
def test_a_pixel_takes_one_byte(with_vector):
    with qs.Sampler(qs.tasks(Camera, env_args={"with_vector": with_vector})) as sampler:
        spec, actor = sampler.spec, qs.RandomActor(sampler.spec)
        rollout = as_rows(sampler.rows(actor, [{}], key(), slots=1, rows=4))
    replay = Replay.empty(spec.observation, 1, 4, 0).added(rollout, np.arange(1))
    assert_same(replay.transitions(*held_rows(replay)).obs, rollout.obs[0])
    assert sum(x.nbytes for x in contents(replay).values()) == 4 * row_bytes(spec)
    assert row_bytes(spec) < 2 * 9 * 11 * 3 + 40


@given(st.integers(1, 3), st.integers(1, 40), st.integers(0, 1000))
def test_the_files_serve_the_last_checkpoint_wherever_a_save_is_cut_off(
    tmp_path_factory, monkeypatch, lanes, capacity, seed
):
    monkeypatch.setattr(replay_files, "_SEGMENT_BYTES", 500)
    folder, rng = tmp_path_factory.mktemp("run") / "replay", np.random.default_rng(seed)
    files, streams = ReplayFiles(folder), Streams(lanes, seed)
    replay, checkpoint = Replay.empty(SPACE, lanes, capacity, ROWS), None
    for _ in range(12):
        for _ in range(rng.integers(1, 4)):
            replay = streams.add_to(replay)
        files.save(replay)
        if checkpoint is None or rng.random() < 0.7:
            checkpoint = (replay.written, contents(replay))
            if rng.random() < 0.8:
                files.prune(replay)
                continue
        files = ReplayFiles(folder)  # it was killed, and resumes
        replay = files.load(Replay(checkpoint[0], replay.store.emptied()))
        assert_same(contents(replay), checkpoint[1])


def test_a_save_writes_little_and_old_files_go(monkeypatch):
    monkeypatch.setattr(replay_files, "_SEGMENT_BYTES", 500)
    files, streams, replay = (
        ReplayFiles(Path("replay")),
        Streams(1, 0),
        Replay.empty(SPACE, 1, 200, ROWS),
    )
    written, write = [], replay_files.write_arrays
    monkeypatch.setattr(
        replay_files, "write_arrays", lambda p, x: (written.append(len(x["obs"])), write(p, x))
    )
    for _ in range(200):
        replay = streams.add_to(replay)
        files.save(replay)
        files.prune(replay)
    paths = sorted(Path("replay").iterdir())
    assert max(written) < 20 and replay.written[0] > 700 and 10 < len(paths) < 20

    def load():
        return ReplayFiles(Path("replay")).load(Replay(replay.written, replay.store.emptied()))

    paths[3].write_bytes(paths[3].read_bytes()[:-1] + b"\x07")
    with pytest.raises(qs.InputError, match=r"checksum is wrong.*delete that folder"):
        load()
    paths[3].unlink()
    with pytest.raises(qs.InputError, match="files are missing"):
        load()


@given(st.integers(0, 10**6), st.integers(1, 80))
def test_whole_episodes_come_in_order_from_their_starts(seed, count):
    streams, replay = Streams(3, seed), Replay.empty(SPACE, 3, 20, ROWS)
    for _ in range(12):
        replay = streams.add_to(replay)
    whole = {}
    for kept in map(np.array, streams.kept):
        for episode in set(kept[:, 0]) - set(kept[:-20, 0]):
            whole[episode] = kept[kept[:, 0] == episode]

    found = replay.transitions(*replay.whole_episodes(np.random.default_rng(seed), count)).obs
    order = dict.fromkeys(found[:, 0])
    np.testing.assert_array_equal(found, np.concatenate([whole[x] for x in order])[:count])
    assert len(found) == min(count, sum(map(len, whole.values())))
