"""Training, and the agent that results. Start at `run`, then `loop` and `agent`.

`timetable` keeps every command to its `--minutes`, by the cost model in `forecast`.
"""
