"""--device, and the parts of --ray that need no cluster. tests/cluster has the rest."""

import json
import pickle
import socket
import sys
import types
from pathlib import Path

import jax
import pytest
from helpers import REPOSITORY, run_script

import quickstudy as qs
from quickstudy.extras.cluster import shipping
from quickstudy.sampling.layout import Layout

SECOND_DEVICE = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import quickstudy as qs
from jax._src.interpreters import pxla
from quickstudy.sampling import jax_setup, layout
from simulators import Line

stand_in, used, execute = jax.devices("cpu")[1], set(), pxla.ExecuteReplicated.__call__
jax_setup.find_device = layout.find_device = lambda name: stand_in

def watched(self, *arguments):
    used.add((self.name, self._local_devices[0] == stand_in))
    return execute(self, *arguments)

pxla.ExecuteReplicated.__call__ = watched
ppo = qs.PPO(num_envs=2, rollout_steps=4, hidden_sizes=(4,))
qs.train(ppo, qs.tasks(Line), iterations=1, workers=0, device="gpu")
print(sorted(used))
assert jax.config.values["jax_default_device"] is None
"""


def test_the_policy_and_every_thread_of_the_learner_use_the_chosen_device():
    """A second CPU device stands in for the GPU."""
    result = run_script(SECOND_DEVICE)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("(_act)", "_fit_policy", "fit_critic"))
    assert "False" not in result.stdout


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is one")
@pytest.mark.parametrize(
    "command",
    [
        "train maml navigation --out run",
        "compare maml navigation --steps 10 --out run",
        "check navigation",
        "eval SAMPLE",
        "adapt SAMPLE --out run",
    ],
)
def test_a_gpu_that_is_absent_is_an_error(command, cli):
    sample = REPOSITORY / "tests" / "samples" / "format-1" / "trained"
    result = cli(*(sample if w == "SAMPLE" else w for w in command.split()), "--device gpu")
    assert result.status == 2 and "no GPU" in result.err and '".[cuda]"' in result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray local", "HOST:PORT or auto"),
        ("--ray ray://127.0.0.1:10001", "HOST:PORT or auto"),
        ("--ray 127.0.0.1:99999", "HOST:PORT or auto"),
        ("--ray auto --workers 0", "cannot be 0"),
        ("--ray auto", 'pip install ".[ray]"'),
        ("--device tpu", "one of cpu, gpu"),
    ],
)
def test_refusals(flags, message, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("train maml navigation --out run", flags)
    assert result.status == 2 and message in result.err and not Path("run").exists()


def test_an_address_where_nothing_listens_is_refused_before_ray_tries_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(is_initialized=lambda: False))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = cli(f"train maml navigation --ray 127.0.0.1:{unused.getsockname()[1]}")
    assert result.status == 2 and "No Ray cluster answers" in result.err


def test_a_runs_own_cluster_and_device_are_never_used_unasked(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    qs.load(REPOSITORY / "tests" / "samples" / "format-1" / "trained").save("run")
    config = json.loads(Path("run/config.json").read_text())
    config["layout"] |= {"ray": "127.0.0.1:1", "device": "gpu", "workers": 256}
    Path("run/config.json").write_text(json.dumps(config))
    for command in ("eval run --tasks 2", "resume run", "train --config run --iterations 1"):
        result = cli(command)
        assert result.status == 0 and "needs no workers" not in result.err
    assert Layout(2, 8).relaunched(ray="auto") == Layout(None, 8, ray="auto")


@pytest.fixture
def project(monkeypatch):
    sent = ["sim/__init__.py", "sim/model.xml", "sim/data/demand.csv"]
    kept = [".env", ".git/config", "env/pyvenv.cfg", "env/lib/x.py", "runs/a/metrics.jsonl"]
    kept = [f"sim/{name}" for name in kept]
    for name in sent + kept:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text("")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    module = types.ModuleType("sim")
    module.__file__ = str(Path("project/sim/__init__.py").absolute())
    modules = {module.__name__: module, "json": json, "jax": jax, "quickstudy": qs}
    monkeypatch.setattr(shipping, "sys", types.SimpleNamespace(modules=modules))
    return sent


def test_only_a_users_own_code_and_its_data_are_sent(project):
    ((folder, files),) = shipping.gather(pickle.dumps(None)).folders.items()
    assert Path(folder).name == "project" and sorted(files) == sorted(project)


def test_linked_folders_are_sent_but_not_for_ever(project):
    Path("shared").mkdir()
    Path("shared/mesh.stl").write_text("")
    Path("project/sim/assets").symlink_to("../../shared")
    Path("shared/back").symlink_to("../project/sim")
    ((_, files),) = shipping.gather(pickle.dumps(None)).folders.items()
    assert sorted(files) == sorted([*project, "sim/assets/mesh.stl"])


def test_a_node_reads_the_data_that_was_sent_and_not_its_own(project, monkeypatch, tmp_path):
    monkeypatch.chdir("project")
    shipment = shipping.gather(pickle.dumps(None))._replace(named_files=[])
    Path("sim/data/demand.csv").write_text("stale")
    monkeypatch.setattr(shipping, "sys", sys)
    monkeypatch.setattr(shipping, "use_copies", lambda copies: None)
    shipment.unpack(tmp_path / "node")
    assert Path("sim/data/demand.csv").read_text() == ""


def test_a_folder_that_is_too_large_is_refused_unread(project):
    with Path("project/sim/data/video.bin").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(qs.InputError, match="over 100 MB"):
        shipping.gather(pickle.dumps(None))
