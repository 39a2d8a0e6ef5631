"""`quickstudy play`: episodes as a video or in a window.

Start at `episodes`, which plays them on a scene that `staging` opens. `montage` shows the frames.
"""
