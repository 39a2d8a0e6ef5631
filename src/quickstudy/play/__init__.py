"""Watch a run: play its episodes, draw them, and show them side by side."""
