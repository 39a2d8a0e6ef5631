import os
import subprocess

import pytest

from quickstudy.core.errors import shell_line, shell_word


def test_only_what_needs_quotes_gets_them_and_they_are_double():
    words = ["--vary", "mass=uniform(1,5)", r"runs\my crane", "it's", ""]
    assert shell_line(words) == r'''--vary "mass=uniform(1,5)" "runs\my crane" "it's" ""'''


@pytest.mark.skipif(os.name != "posix", reason="asks a POSIX shell")
@pytest.mark.parametrize(
    "word",
    ["a b", "a(1,2)", "it's", 'a"b', "$HOME", "`pwd`", "a!", "a\\", r"a\\b", r"a\b", "a\\\nb"],
)
def test_a_shell_reads_back_the_word(word):
    echoed = subprocess.check_output(f"printf %s {shell_word(word)}", shell=True, text=True)
    assert echoed == word
