"""The HTML page of a run, a comparison or a study. Start at `subjects`, or at `study`."""
