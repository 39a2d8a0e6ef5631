"""Demonstrations: recorded episodes in other tools' formats.

Start at `reading`, which picks a file's reader. `roles` names its columns, `steps` cuts its rows
into episodes, and `fitting` matches them to an environment for a run. `recording` writes them.
"""
