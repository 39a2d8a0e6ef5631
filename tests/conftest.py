import gc
import io
import json
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib
import pytest
from hypothesis import HealthCheck, settings

from quickstudy.cli.main import run
from quickstudy.sampling.jax_setup import set_up_jax

# The tests spend most of their time compiling, and these flags save a third of that. Another
# version of XLA would abort on a flag that it does not know.
if jaxlib.__version__.startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
        "--xla_cpu_parallel_codegen_split_count=1",
    )

# As the command does. JAX keeps what it traces, and walking that again and again is slow.
gc.set_threshold(20_000, 50)

# Broadcasting [N] against [N, 1] is the classic silent fault of RL code.
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

os.environ["QUICKSTUDY_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "quickstudy")
set_up_jax()


@pytest.fixture(scope="session", autouse=True)
def _private_data(tmp_path_factory):
    os.environ["QUICKSTUDY_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Text is split at spaces; a path is kept whole."""

    def command(*parts):
        words = [w for p in parts for w in (p.split() if isinstance(p, str) else [str(p)])]
        capsys.readouterr()
        results = io.StringIO()
        status = run(words, results)
        return Result(status, results.getvalue(), capsys.readouterr().err)

    return command
