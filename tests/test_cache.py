"""The cache holds code, so it must be private. It may also lie among the user's own files."""

import grp
import os
import pwd
from pathlib import Path

import jax
import pytest

import quickstudy as qs
from quickstudy.core.machine import cache_folder
from quickstudy.sampling import jax_setup

pytestmark = pytest.mark.filterwarnings("error::quickstudy.QuickstudyWarning")


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTUDY_CACHE_DIR", str(tmp_path / "above" / "cache"))
    return tmp_path / "above" / "cache" / "compiled"


def assert_avoided(usual, reason):
    with pytest.warns(qs.QuickstudyWarning, match=f"{reason}.*QUICKSTUDY_CACHE_DIR"):
        other = cache_folder("compiled")
    assert other != usual.resolve() and not list(other.iterdir())
    assert cache_folder("compiled") == other  # with no second warning


def test_it_is_made_private_whatever_the_umask(usual):
    before = os.umask(0)
    try:
        assert cache_folder("compiled") == usual
        (usual / "entry").touch()
    finally:
        os.umask(before)
    assert cache_folder("compiled") == usual


@pytest.mark.parametrize(
    ("place", "mode"),
    [(".", 0o777), (".", 0o1777), ("..", 0o757), ("../..", 0o777), ("entry", 0o666)],
)
def test_one_that_others_can_change_is_not_used(usual, place, mode):
    (cache_folder("compiled") / "entry").touch()
    usual.chmod(0o755)
    (usual / place).chmod(mode)
    assert_avoided(usual, "other users can write")


def test_a_sticky_parent_is_safe(usual):
    cache_folder("compiled").parent.chmod(0o1777)
    assert cache_folder("compiled") == usual


def test_a_link_is_judged_by_where_it_leads(usual):
    Path("shared/own").mkdir(parents=True)
    usual.parent.mkdir(parents=True)
    usual.symlink_to(Path("shared/own").absolute())
    assert cache_folder("compiled") == usual.resolve()
    Path("shared").chmod(0o777)
    assert_avoided(usual, "other users can write to .*shared")


def reported(monkeypatch, path, index, value):
    """Only root can give a folder away, so one field of its status is replaced."""
    real = Path.lstat

    def lstat(self):
        fields = list(real(self))
        fields[index] = value if self == path else fields[index]
        return os.stat_result(fields)

    monkeypatch.setattr(Path, "lstat", lstat)


def test_one_that_another_user_owns_is_not_used(usual, monkeypatch):
    reported(monkeypatch, usual.parent, 4, os.geteuid() + 4321)
    assert_avoided(usual, "belongs to another user")


def test_a_group_may_write_only_if_it_is_the_owners_own(usual, monkeypatch):
    cache_folder("compiled").parent.chmod(0o775)
    reported(monkeypatch, usual.parent, 5, 4321)
    name, members = pwd.getpwuid(os.geteuid()).pw_name, []
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group((name, "", gid, members)))
    assert cache_folder("compiled") == usual
    members.append("colleague")
    assert_avoided(usual, "other users can write")


def test_one_that_cannot_be_made_is_replaced_in_silence(usual):
    Path("above").touch()
    assert cache_folder("compiled").is_dir()


def test_jaxs_own_setting_is_held_to_the_same_rule(usual):
    before, shared = jax.config.values["jax_compilation_cache_dir"], Path("shared").absolute()
    try:
        jax.config.update("jax_compilation_cache_dir", str(shared))
        jax_setup.set_up_jax()
        assert jax.config.values["jax_compilation_cache_dir"] == str(shared)
        shared.chmod(0o777)
        with pytest.warns(qs.QuickstudyWarning, match="other users can write"):
            jax_setup.set_up_jax()
        jax.jit(lambda x: x + 4321)(1)
        assert not list(shared.iterdir())

        # The size limit removes what JAX has just written, and nothing of the user's.
        assert list(usual.iterdir())
        (usual / "results-cache").write_text("mine")
        os.utime(usual / "results-cache", (0, 0))
        (usual / f"{'a' * 64}-trace").write_text("ours")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax_setup, "_LARGEST_BYTES", 0)
            jax_setup._remove_oldest(usual)
        assert [each.name for each in usual.iterdir()] == ["results-cache"]
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
        jax_setup.reset_cache()
