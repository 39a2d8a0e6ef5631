"""Which files go to a cluster's nodes. It needs no Ray."""

import pickle
import sys
from pathlib import Path

import pytest

import quickstudy as qs
from quickstudy.core.user_code import import_user_module
from quickstudy.extras.cluster import shipping

SIMULATOR = '''
"""Fitted to notes.txt"""
from pathlib import Path

HERE = Path(__file__).parent
TABLES = HERE / "tables" / "pump.csv", "tables/valve.csv", "weather/*.epw", "arm.xml"
OTHERS = "../outside.txt", ".env", "*", ".", "private", "train"

def later():
    import lazy
    from loose import used
    from package.inner import deep
'''
NEEDED = {
    "sim.py": SIMULATOR,
    "lazy.py": "GAINS = 'gains.json'",
    "gains.json": "",
    "loose/used.py": "from .neighbour import x",
    "loose/neighbour.py": "",
    "package/__init__.py": "",
    "package/inner.py": "",
    "package/assets/any.bin": "",
    "tables/pump.csv": "",
    "tables/valve.csv": "",
    "weather/oslo.epw": "",
    "arm.xml": '<mujoco><compiler meshdir="meshes"/><mesh file="link.stl"/></mujoco>',
    "meshes/link.stl": "",
    "demand.csv": "",
}
PRIVATE = (
    *("notes.txt", "train.py", "units.csv", "id_rsa", ".env", "../outside.txt", "private/tax.pdf"),
    *("loose/unused.py", "tables/prices.csv", "weather/todo.txt", "package/.secret"),
)


@pytest.fixture
def sent(monkeypatch):
    folder = Path("desk").absolute()
    for name, text in (NEEDED | dict.fromkeys(PRIVATE, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = import_user_module(str(folder / "sim.py"))
    settings = pickle.dumps({"demand": "demand.csv", "table": str(folder / "units.csv")})
    yield lambda: set(shipping.gather(settings).folders[str(folder)])
    del sys.modules[module.__name__]


def test_a_lone_file_takes_only_what_it_imports_and_names(sent):
    with Path("desk/film.mp4").open("wb") as large:
        large.truncate(2 * shipping._MOST_BYTES)
    assert sent() == NEEDED.keys()


def test_too_much_is_refused_with_the_file_that_passes_the_limit(sent):
    with Path("desk/demand.csv").open("wb") as large:
        large.truncate(2 * shipping._MOST_BYTES)
    with pytest.raises(qs.InputError, match=r"over 100 MB .*demand\.csv.*absolute path"):
        sent()
