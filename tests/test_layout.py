"""The main job stands without the other methods and the extras."""

import pytest

from quickstudy.core.extensions import EXTENSIONS, extension


@pytest.mark.parametrize("name", [name for names in EXTENSIONS.values() for name in names])
def test_each_extension_leads_somewhere(name):
    assert callable(extension(name))
