"""The main job stands without the other methods and the extras."""

import re

import pytest
from helpers import REPOSITORY

from quickstudy.core.extensions import EXTENSIONS, extension

SOURCE = REPOSITORY / "src/quickstudy"


@pytest.mark.parametrize("name", [name for names in EXTENSIONS.values() for name in names])
def test_each_extension_leads_somewhere(name):
    assert callable(extension(name))


def test_the_architecture_names_files_that_exist():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    packages = "|".join(x.name for x in SOURCE.iterdir() if (x / "__init__.py").exists())
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)) - {"src/quickstudy/"}
    assert len([x for x in paths if re.match(packages, x)]) > 40
    assert not [x for x in paths if not ((SOURCE / x).exists() or (REPOSITORY / x).exists())]
