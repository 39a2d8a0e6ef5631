"""Show a montage in a window."""

import os
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.play.montage import HOLD_SECONDS, Montage
from quickstudy.play.opengl import has_display
from quickstudy.play.scene import require_module

_UNSEEN_DRIVERS = ("dummy", "offscreen", "evdev")  # SDL falls back on these without a word


def require_display() -> Any:
    """pygame, once it is known that it can open a window."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # Ctrl-C and SIGTERM are ours
    pygame, chosen = require_module("pygame", "A window"), os.environ.get("SDL_VIDEODRIVER")
    detail = ""
    if chosen or has_display():
        try:
            pygame.display.init()
            if chosen or pygame.display.get_driver() not in _UNSEEN_DRIVERS:
                return pygame
        except pygame.error as error:
            detail = f" ({error})"
    raise InputError(
        f"There is no display to open a window on{detail}. Write a file with --video FILE.gif or "
        "FILE.mp4, or get a display: ssh -X, or a virtual one from Xvfb (apt install xvfb)."
    )


def show(montage: Montage, loop: bool) -> None:
    """Space pauses, R starts again, and Escape closes."""
    pygame = require_display()
    try:
        screen, clock = pygame.display.set_mode(montage.size), pygame.time.Clock()
        pygame.display.set_caption("quickstudy play (Space: pause, R: again, Esc: close)")
        length, number, paused = len(montage) + round(HOLD_SECONDS * montage.fps), 0, False
        while loop or number < length:
            for event in pygame.event.get():
                key = event.key if event.type == pygame.KEYDOWN else None
                if event.type == pygame.QUIT or key == pygame.K_ESCAPE:
                    return
                paused ^= key == pygame.K_SPACE
                number *= key != pygame.K_r
            picture = montage.picture(min(number % length, len(montage) - 1))
            screen.blit(pygame.image.frombuffer(picture.tobytes(), montage.size, "RGB"), (0, 0))
            pygame.display.flip()
            clock.tick(montage.fps)
            number += not paused
    finally:
        pygame.display.quit()
