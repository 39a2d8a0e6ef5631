"""Recorded episodes in other tools' formats. Start at `reading`, or at `recording` to write."""
