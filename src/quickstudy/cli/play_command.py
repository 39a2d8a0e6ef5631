"""`quickstudy play`."""

from collections.abc import Sequence

from quickstudy.cli.options import (
    add_run_options,
    add_task_option,
    open_run,
    run_folder,
    typed_recipe,
    typed_task,
)
from quickstudy.cli.parser import Parser, number
from quickstudy.cli.progress import progress_display
from quickstudy.core.errors import import_extra, listed, warn
from quickstudy.core.options import flag, take_options
from quickstudy.plants.recipe import REAL_PLANT
from quickstudy.proof.held_out import EvalOptions


def run(arguments: Sequence[str]) -> str:
    parser = Parser("play", "RUN [--video FILE] [options]", prints_json=False)
    parser.add_argument("--video", metavar="FILE", help="write a .gif or .mp4, and open no window")
    parser.add_argument("--loop", action="store_true", help="repeat until the window is closed")
    add_task_option(parser, "the task's values (default: a test task, or an adapted run's own)")
    text = "of adaptation (default: as trained, or none for an adapted run)"
    parser.add_argument("--stages", type=number, metavar="N", help=text)
    text = "show the likeliest actions; adapting still explores"
    parser.add_argument("--deterministic", action="store_true", help=text)
    parser.add_options("tasks", EvalOptions, skip={"tasks", "stages", "episodes", "deterministic"})
    add_run_options(parser)
    given = parser.parse(arguments)
    for first, second in (("task", "split"), ("video", "loop")):
        if first in given and second in given:
            parser.error(f"--{second} would have no effect beside --{first}. Drop one of them.")
    options = take_options(EvalOptions, {"deterministic": False} | given | {"tasks": 1})
    values, config = typed_task(given), run_folder(given).read_config()

    import_extra("PIL", "play", "play needs the play extra")  # before the modules that import it
    from quickstudy.extras.play import episodes, montage

    path = montage.checked_destination(given["video"]) if "video" in given else None
    if path is None:
        montage.require_display()
    recipe = config.recipe.overlaid(typed_recipe(given))
    if recipe.real_plant:
        warn(f"play shows the simulator as it is, without {listed(map(flag, recipe.real_plant))}.")
    agent, family, layout = open_run(given | dict.fromkeys(REAL_PLANT, 0))
    in_process = given.get("workers") == 0
    with progress_display("playing") as show:
        film = episodes.record_film(
            agent, family, layout, options, values, in_process=in_process, on_progress=show
        )

    lines = [film.title]
    for reel in film.reels:
        steps, total, _ = reel.frames[-1]
        lines.append(f"{reel.label}: return {total:,.2f} in {steps:,} step{'s' * (steps > 1)}")
    if path is None:
        montage.show(montage.Montage(film), loop="loop" in given)
    else:
        lines.append(f"{'Replaced' if path.exists() else 'Wrote'} {given['video']}")
        montage.write_video(montage.Montage(film), path)
    return "\n".join(lines)
