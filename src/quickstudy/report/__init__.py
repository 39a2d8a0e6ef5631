"""The HTML page of a run, a comparison or a study.

Start at `study` for a study's page, and at `page` for the others. `subjects` reads the folders,
and `summary` has the box that opens each page. Sentences about scores are in `proof/wording.py`.
"""
