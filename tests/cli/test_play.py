import re
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from drawn_simulators import RED
from helpers import REPOSITORY
from PIL import Image

import quickstudy as qs
from quickstudy.extras.play import montage, mujoco_scene, scene
from quickstudy.extras.play.episodes import Film
from quickstudy.sampling import process

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"
MAML, ADAPTED, RL2, PPO = (SAMPLES / name for name in ("trained", "adapted", "rl2", "ppo"))
GOAL_GREEN, START_GREY = (124, 207, 154), (89, 97, 110)


def drawn(name):
    return Path(f"{REPOSITORY / 'tests' / 'drawn_simulators.py'}:{name}")


def panels(result):
    """The return and the steps of each, by its label."""
    assert result.status == 0, result.err
    found = re.findall(r"^(.*): return (\S+) in (\S+) step", result.out, re.MULTILINE)
    return {label: tuple(float(x.replace(",", "")) for x in rest) for label, *rest in found}


def last_frame(path="a.gif"):
    with Image.open(path) as gif:
        gif.seek(gif.n_frames - 1)
        return np.asarray(gif.convert("RGB"), int)


def where(picture, colour):
    return np.abs(picture - colour).max(axis=-1) < 12


@pytest.fixture
def no_sampling(monkeypatch):
    monkeypatch.setattr(qs.Sampler, "_collect", lambda *_: pytest.fail("it sampled"))


@pytest.fixture(scope="module")
def skills(tmp_path_factory):
    out = tmp_path_factory.mktemp("play") / "skills"
    method = qs.Skills(position=("0", "1"), num_skills=3, hidden_sizes=(8,))
    qs.train(method, qs.tasks("rover", horizon=4), iterations=1, out=out)
    return out


def test_the_panels_are_what_eval_scores_before_and_after_adapt(cli):
    task = "--task goal=[0.4,-0.3] --seed 3"
    shown = panels(cli("play", MAML, task, "--deterministic --video a.gif"))
    (before, _), (after, _) = shown.values()
    assert [label.split()[0] for label in shown] == ["before", "after"] and before != after
    for half in np.split(last_frame()[75:], 2, axis=1):
        goal, start = (np.argwhere(where(half, x)).mean(axis=0) for x in (GOAL_GREEN, START_GREY))
        down, right = goal - start
        assert right > 0 and down / right == pytest.approx(0.75, abs=0.05)

    assert cli("adapt", MAML, task, "--out adapted").status == 0
    (scored,) = cli("eval adapted --deterministic --episodes 5 --json").json["curve"]
    assert after == pytest.approx(scored["return"]["mean"], abs=0.011)


def test_one_panel_unless_there_is_something_to_compare(cli):
    short = "--horizon 3 --video a.gif"
    assert list(panels(cli("play", PPO, short))) == ["ppo"]
    assert list(panels(cli("play", MAML, short, "--stages 0"))) == ["before adaptation"]
    result = cli("play", ADAPTED, short)
    assert list(panels(result)) == ["after adaptation (1 stage, 412 steps)"]
    assert "goal=[0.3, -0.2]" in result.out and "Replaced a.gif" in result.out


def test_memory_adapts_and_the_seed_decides_the_rest(cli):
    first, again, other = (cli("play", RL2, f"--seed {n} --video a.gif") for n in (0, 0, 1))
    assert list(panels(first))[1] == "after adaptation (1 stage, 3 steps)"
    assert panels(first) == panels(again) != panels(other)
    assert "no further than it was trained" in cli("play", RL2, "--stages 9 --video a.gif").err


@pytest.mark.parametrize("name", ["Painter", "wrapped", "OldPainter"])
def test_an_environment_draws_itself_and_is_cut_at_the_horizon(cli, name):
    assert panels(cli("play", PPO, "--env", drawn(name), "--video a.gif")) == {"ppo": (3, 3)}
    assert where(last_frame(), RED).mean() > 0.6


def test_without_workers_it_is_drawn_in_this_process(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "mujoco", raising=False)
    monkeypatch.setattr(process, "Child", None)
    result = cli("play", PPO, "--env", drawn("Painter"), "--workers 0 --video a.gif")
    assert panels(result) == {"ppo": (3, 3)}


@pytest.mark.filterwarnings("ignore:os.fork")  # in the reader
def test_an_mp4_of_a_task_of_the_users(cli):
    result = cli("play", PPO, "--env", drawn("Painter"), "--task pay=2 --video new/a.MP4")
    assert panels(result) == {"ppo": (6, 3)}
    details, *frames = imageio_ffmpeg.read_frames("new/a.MP4")
    picture = np.frombuffer(frames[-1], np.uint8).reshape(*details["size"][::-1], 3).astype(int)
    assert len(frames) > 4 and where(picture, RED).mean() > 0.6
    assert [path.name for path in Path("new").iterdir()] == ["a.MP4"]


@pytest.mark.parametrize("env", ["rover", "maze"])
def test_skills_each_get_a_panel(cli, skills, env):
    shown = panels(cli("play", skills, f"--env {env} --video a.gif"))
    assert list(shown) == ["skill 0", "skill 1", "skill 2"]
    thirds = np.array_split(last_frame(), 3, axis=1)
    assert all(where(part, GOAL_GREEN).any() == (env == "maze") for part in thirds)


def test_a_team_plays_until_its_episode_ends(cli):
    method = qs.A2C(hidden_sizes=(8,), num_envs=2)
    qs.train(method, qs.tasks("wildfire", horizon=6), iterations=1, out="team", workers=0)
    ((_, steps),) = panels(cli("play team --horizon 600 --video a.gif")).values()
    assert 6 < steps < 600


def test_mujoco_is_drawn_with_its_goal(cli):
    if mujoco_scene.working_backend() is None:
        pytest.skip("no OpenGL")
    method = qs.A2C(hidden_sizes=(8,), num_envs=2)
    tasks = qs.tasks(f"{REPOSITORY / 'examples' / 'puck.py'}:Puck", horizon=3, reveal_task=True)
    qs.train(method, tasks, iterations=1, out="puck")
    ((total, _),) = panels(cli("play puck --task goal=[-1,0] --video a.gif")).values()
    red, green, blue = np.moveaxis(last_frame(), -1, 0)
    goal, puck = (np.nonzero(x > y + 60)[1].mean() for x, y in ((green, blue), (blue, red)))
    assert total == pytest.approx(-3, abs=0.3) and goal < puck - 50


def test_without_opengl_there_is_one_message(cli, monkeypatch, no_sampling):
    Path("sim.py").write_text(
        "import mujoco\nfrom drawn_simulators import Blind\nclass Sim(Blind):\n"
        "    def render(self):\n"
        "        mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'))\n"
    )
    monkeypatch.setattr(mujoco_scene, "_PROBE", "import os; os.abort()")
    status, _, err = cli("play", MAML, "--env sim.py:Sim --video a.gif")
    assert status == 2 and "needs OpenGL" in err and err.count("\n") == 1
    assert "libosmesa6" in err or sys.platform != "linux"


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Blind", "", "drawn_simulators.py:Blind cannot be drawn: it has no render method"),
        ("Painter", "--env-arg fault=text", "Painter cannot be drawn: its render gave str"),
        ("Painter", "--env-arg fault=import", 'pip install ".[play]"'),
    ],
)
def test_what_cannot_be_drawn_is_refused_before_sampling(cli, no_sampling, env, options, message):
    status, _, err = cli("play", MAML, "--env", drawn(env), options, "--video a.gif")
    assert status == 2 and message in err and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--video a.avi", "ends in .gif or .mp4"),
        ("--video folder.gif", "is not a file"),
        ("--video file/a.gif", "Cannot write file/a.gif"),
        ("--video a.gif --loop", "--loop would have no effect"),
        ("--video a.gif --task gaol=1", "Did you mean goal?"),
        ("--video a.gif --stages 1", "ppo does not adapt"),
        ("--video a.gif --env bandit", "same spaces"),
        ("", "no display to open a window on"),
    ],
)
def test_bad_input(cli, monkeypatch, no_sampling, options, message):
    Path("folder.gif").mkdir()
    Path("file").touch()
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    monkeypatch.setattr(montage, "has_display", lambda: False)
    status, _, err = cli("play", PPO, options)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("module", "options"), [("PIL", ""), ("pygame", ""), ("imageio_ffmpeg", "--video a.mp4")]
)
def test_a_missing_package_gives_the_install_line(cli, monkeypatch, module, options):
    monkeypatch.setitem(sys.modules, module, None)
    for name in ("cli.play_command", "extras.play.scene"):  # the command must load without Pillow
        monkeypatch.delitem(sys.modules, f"quickstudy.{name}", raising=False)
    status, _, err = cli("play", PPO, options)
    assert status == 2 and 'pip install ".[play]"' in err


@pytest.mark.parametrize(("fault", "message"), [("abort", "died"), ("hang", "hung")])
def test_a_renderer_that_fails_leaves_the_old_video(cli, fault, message):
    Path("a.gif").write_text("old")
    options = f"--env-arg fault={fault} --worker-timeout 2 --video a.gif"
    status, _, err = cli("play", PPO, "--env", drawn("Painter"), options)
    assert status == 1 and re.search(f"{message} .* in render", err)
    assert Path("a.gif").read_text() == "old"


def test_an_encoder_that_fails_leaves_the_old_video(cli, monkeypatch):
    Path("a.mp4").write_text("old")
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: "false")
    status, _, err = cli("play", PPO, "--video a.mp4")
    assert status == 1 and "ffmpeg ended with exit code 1" in err
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


@pytest.mark.parametrize("most_bytes", [10**9, 5000])
def test_a_long_episode_is_thinned_evenly(most_bytes):
    long, short = scene.Reel("long", 8, most_bytes), scene.Reel("short", 8, most_bytes)
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    for step in range(5001):
        if step % long.stride == 0 or step == 5000:
            long.add(step, step, noise)
    short.add(0, 0, noise)
    steps = [frame.step for frame in long.frames]
    assert steps == [*range(0, 5000, long.stride), 5000]
    assert 10 < len(steps) <= min(scene.MOST_FRAMES, most_bytes / noise.size + 1)
    assert len(list(montage.Montage(Film("", [long, short], 20)))) == len(steps)


def test_the_window_shows_the_video_and_closes(cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(montage, "HOLD_SECONDS", 0)
    pygame, shown, keys = montage.require_display(), [], {}

    def flip():
        shown.append(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1))
        if len(shown) in keys:
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=keys[len(shown)]))

    monkeypatch.setattr(pygame.display, "flip", flip)
    assert panels(cli("play", PPO)) == panels(cli("play", PPO, "--video a.gif"))
    assert len(shown) == 4 and np.abs(shown[-1] - last_frame()).mean() < 2

    once, shown[:] = [picture.tobytes() for picture in shown], []
    keys.update({5: pygame.K_SPACE, 7: pygame.K_r, 8: pygame.K_ESCAPE})
    assert cli("play", PPO, "--loop").status == 0
    assert [once.index(picture.tobytes()) for picture in shown] == [0, 1, 2, 3, 0, 1, 1, 0]
