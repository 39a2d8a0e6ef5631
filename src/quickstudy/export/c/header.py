"""A controller's .h file, which is its manual."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.spaces import Box, Choices, indexed
from quickstudy.export.c.source import Source, observed_ports, step_signature
from quickstudy.export.wiring import Port


def identifier(stem: str) -> str:
    letters = "".join(
        x for x in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(x)
    )
    name = "_".join(re.findall("[A-Za-z0-9]+", letters))
    if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", stem):
        return stem
    return name if name[:1].isalpha() else f"controller_{name}".rstrip("_")


def c_file(source: Source, header_name: str) -> str:
    note = _comment(["Written by quickstudy. Its header is the manual."])
    return f'{note}\n#include "{header_name}"\n\n#include <math.h>\n\n{source.text}'


def header_file(source: Source, name: str, about: Mapping[str, Any]) -> str:
    step, upper = source.step, name.upper()
    observations = _entries(observed_ports(step), about.get("observation_names"))
    for place in about.get("constant_observations", ()):
        observations[place] = observations[place][0], "ignored: it never changed in training"
    actions = _entries({"action": step.outputs["action"]}, about.get("action_names"))
    sizes = {"OBSERVATION": len(observations), "ACTION": len(actions)}
    sizes |= {"ESTIMATE": len(step.estimated)} if step.estimated else {}
    fields = [f"    float memory[{step.inputs['memory'].size}];"]
    if "noise" in step.inputs:
        fields.append("    unsigned long seed; /* set it after a reset for other draws */")
    parts = [
        _comment(_overview(source, name, about)),
        f"#ifndef QUICKSTUDY_{upper}_H\n#define QUICKSTUDY_{upper}_H",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "\n".join(f"#define {upper}_{what}_SIZE {size}" for what, size in sizes.items()),
        "\n".join(["typedef struct {", *fields, f"}} {name}_state;"]),
        _comment(["Forget everything. Call it first, and for a new plant. Not for an episode."])
        + f"\nvoid {name}_reset({name}_state *state);",
        _comment(_step_manual(source, observations, actions)) + f"\n{step_signature(name)};",
    ]
    if step.estimated:
        text = [
            "What it has found out, in the conditions' own units, with standard deviations. An "
            "entry KEY=VALUE is the probability of that value.",
            *_table("mean", [(each, "") for each in step.estimated]),
        ]
        declared = f"void {name}_estimate(const {name}_state *state, float *mean, float *std);"
        parts.append(f"{_comment(text)}\n{declared}")
    if "unfamiliar" in step.outputs:
        text = ["1 while what it sees fits no condition that it was trained on. Have a fallback."]
        parts.append(f"{_comment(text)}\nint {name}_unfamiliar(const {name}_state *state);")
    text = ["0 if the weights are whole, and this build repeats a few recorded steps."]
    parts.append(f"{_comment(text)}\nint {name}_self_test(void);")
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def footprint(source: Source) -> str:
    return (
        f"On a Cortex-M4 it takes about {source.flash_bytes / 1000:.1f} kB of flash, with the C "
        f"library's maths. Its RAM is {source.state_bytes} bytes for each state, and about "
        f"{source.stack_bytes} bytes of stack."
    )


def _overview(source: Source, name: str, about: Mapping[str, Any]) -> list[str]:
    lines = [
        f"A controller for {about['env']}, trained by quickstudy's {about['algorithm']} on "
        f"episodes of {about['horizon']} steps. Call it at the simulator's rate.",
        "",
        f"    {name}_state state;",
        f"    {name}_reset(&state);",
        f"    {name}_step(&state, observation, reward, first, action);",
        "",
    ]
    if about["trained_on"]:
        lines.append("It was trained on these conditions. Nothing is known of it on others.")
        lines += [*(f"    {key} = {text}" for key, text in about["trained_on"].items()), ""]
    if about["adapted_stages"]:
        lines += [f"It has since adapted to {about['adapted_task'] or 'one plant'}.", ""]
    if "distilled" in about:
        lines += [about["distilled"], ""]
    return [
        *lines,
        "It is C99, and needs only <math.h>. It has no heap and no global state, and every loop "
        f"has a fixed length. {footprint(source)}",
    ]


def _step_manual(
    source: Source, observations: Sequence[tuple[str, str]], actions: Sequence[tuple[str, str]]
) -> list[str]:
    reward = "is the raw reward since the last action, also across episodes, and at first 0."
    first = "is 1 where the observation begins an episode. On a plant that runs on, only once."
    reward, first = (
        "is not used. Give 0." if what in source.step.unused else text
        for what, text in (("reward", reward), ("first", first))
    )
    return [
        "Take in a raw observation, and give an action within its bounds, in the plant's units.",
        "",
        *_table("observation", observations),
        "",
        *_table("action", actions),
        "",
        f"reward {reward}",
        f"first {first}",
        "",
        "It returns 0. If an input is NaN or infinite, or a discrete one has no legal value, it "
        "returns 1, leaves the state alone, and repeats the last action. At first that is the "
        "middle of the range.",
    ]


def _entries(ports: Mapping[str, Port], names: Sequence[str] | None) -> list[tuple[str, str]]:
    """The name and the bounds of each entry of these ports."""
    entries: list[tuple[str, str]] = []
    for name, port in ports.items():
        if isinstance(space := port.space, Box):
            low, high = (np.broadcast_to(x, port.size) for x in (space.low, space.high))
            bounds = [
                f"a whole number, {a:.0f} to {b:.0f}" if is_whole else f"{a:.7g} to {b:.7g}"
                for a, b, is_whole in zip(low, high, space.is_whole, strict=True)
            ]
        elif isinstance(space, Choices):
            spans = zip(space.starts, space.counts, strict=True)
            bounds = [f"a whole number, {start} to {start + count - 1}" for start, count in spans]
        else:
            bounds = ["1 if this choice is allowed, or 0"] * port.size
        entries += zip(indexed(name, port.shape), bounds, strict=True)
    own = dict(enumerate(names or ()))
    return [(own.get(n, name), bounds) for n, (name, bounds) in enumerate(entries)]


def _table(array: str, entries: Sequence[tuple[str, str]]) -> list[str]:
    places = [f"{array}[{n}]" for n in range(len(entries))]
    names = [
        "" if name == place else name for place, (name, _) in zip(places, entries, strict=True)
    ]
    width = max(map(len, names))
    return [
        f"    {place:{len(places[-1])}}  {name:{width and width + 2}}{bounds}".rstrip()
        for place, name, (_, bounds) in zip(places, names, entries, strict=True)
    ]


def _comment(paragraphs: Iterable[str]) -> str:
    """A C comment. Indented lines are not wrapped."""
    lines = []
    for text in map(_inert, paragraphs):
        lines += [text] if text[:1] in ("", " ") else textwrap.wrap(text, 94)
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])


def _inert(text: str) -> str:
    """Escape a user's text, so that it cannot end or begin a comment, or make a trigraph."""
    printable = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", printable)
