"""The command line: parsing and printing.

Start at `main`, which calls `run` in the module `NAME_command`. `parser` makes flags from option
dataclasses, and `options` has the groups of flags that several commands share. `display` shows
progress, and `supervisor` is the parent process that reports a crash or a hang in native code.
"""

COMMANDS = {
    "study": "train a controller for a simulator, prove it, and export it, within some minutes",
    "fit": "fit a simulator to a plant's logs, and say what it lacks",
    "train": "meta-train an algorithm on an environment, and evaluate it",
    "resume": "go on with a run from its last checkpoint",
    "eval": "measure how well a run adapts to tasks that it has not seen",
    "adapt": "adapt a run to one task, and save the result as a run",
    "compare": "train several algorithms at one budget, beside controls, and tabulate them",
    "report": "write one HTML page that shows how runs learned, and whether they adapt",
    "play": "watch a run before and after adaptation, in a window or a video",
    "export": "write a run's controller as C or as an ONNX file, which need no quickstudy",
    "demos": "inspect a file of demonstrations, or record a run's episodes in one",
    "check": "see whether an environment is fit for training",
    "list": "show the algorithms, built-in environments and presets",
}
