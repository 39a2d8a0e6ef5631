"""What the main job never needs: demonstrations, teams, play, Ray and the built-in families.

The rest reaches it only through `core/extensions.py`, and from the commands that are about it.
"""
