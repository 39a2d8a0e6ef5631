"""Traced programs, kept from one start to the next."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import quickstudy as qs
from quickstudy.core.spaces import Box
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.layers import MLP
from quickstudy.sampling import traces

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Calls as a new process would, and says whether the program had to be traced."""
    monkeypatch.setattr(traces, "_folder", tmp_path)
    traced = []

    def program(setting, tree):
        traced.append(setting)
        return {"doubled": jax.tree.map(lambda x: 2 * x, tree), "none": None}

    def call(setting, tree=ROWS):
        traced.clear()
        result = jax.jit(traces.kept(program), static_argnums=0)(setting, tree)
        assert_same(result["doubled"], jax.tree.map(lambda x: 2 * x, tree))
        assert jax.tree.structure(result["doubled"]) == jax.tree.structure(tree)
        return bool(traced)

    return call


def network(activation):
    return MLP([2, 3, 1], activation, output_scale=1, key=jax.random.key(0))


def test_each_different_call_is_traced_once(start):
    calls = [
        (1,),
        (1.0,),
        (masked_mean,),
        (qs.SAC(gamma=0.5),),
        (qs.SAC(gamma=0.6),),
        (1, ROWS.T),
        (1, ROWS.astype(np.int32)),
        (1, [ROWS]),
        (1, network("tanh")),
        (1, network("relu")),
    ]
    assert [start(*call) for call in calls] == [True] * len(calls)
    assert [start(*call) for call in calls] == [False] * len(calls)


def test_a_space_is_the_same_once_it_has_been_used(start):
    space = Box((1,), (-1.0,), (2.0,), "float32")
    assert start(space) and start(Box((1,), (-1.0,), (3.0,), "float32"))
    space.legal(np.zeros(1))
    assert not start(space)


def test_other_settings_or_source_are_traced_anew(start, monkeypatch):
    assert start(1) and not start(1)
    with jax.default_matmul_precision("bfloat16"):
        assert start(1)
    with jax.enable_x64(True):
        assert start(1)
    monkeypatch.setattr(traces, "_software", lambda: b"edited")
    assert start(1)


class Theirs(NamedTuple):
    value: object


class TheirSAC(qs.SAC): ...


@functools.cache
def remembered(): ...


@pytest.mark.parametrize(
    "call",
    [
        (network,),
        (remembered,),
        (TheirSAC(),),
        (functools.partial(masked_mean, mask=lambda: 0),),
        (jax.grad(masked_mean),),  # which has the name of another
        (jnp.vectorize(masked_mean),),
        (1, Theirs(ROWS)),
    ],
)
def test_code_that_could_change_unseen_is_never_kept(start, call, tmp_path):
    assert start(*call) and start(*call) and not list(tmp_path.glob("*-trace"))


def test_a_damaged_file_is_replaced_and_a_missing_folder_does_no_harm(start, tmp_path):
    start(1)
    (file,) = tmp_path.glob("*-trace")
    file.write_bytes(file.read_bytes()[:-9])
    assert start(1) and not start(1)
    traces.keep_traces_in(tmp_path / "gone")
    assert start(1)


def test_a_second_command_keeps_nothing_new_and_learns_the_same(cli):
    words = "train maml navigation --iterations 1 --meta-batch-size 2 --fast-batch-size 2 --out"
    environment, kept = os.environ | {"QUICKSTUDY_CACHE_DIR": "cache"}, []
    for run in ("first", "second"):
        command = [sys.executable, "-m", "quickstudy", *words.split(), run]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        kept.append({x: x.stat().st_mtime_ns for x in Path("cache").rglob("*-trace")})
    assert len(kept[0]) >= 7 and kept[0] == kept[1]
    cli(words, "plain")
    assert_same(qs.load("second").state, qs.load("plain").state)
