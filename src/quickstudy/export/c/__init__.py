"""The traced graph as C99. Start at `source`; `header` writes the manual beside it."""
