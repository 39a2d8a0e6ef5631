"""A controller's .h file, which is its manual."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.spaces import Box, Choices, indexed
from quickstudy.export.c.source import (
    Source,
    applied_signature,
    observed_ports,
    step_signature,
    supervise_signature,
)
from quickstudy.export.c.storage import literal
from quickstudy.export.guard import MISSES, MODES
from quickstudy.export.wiring import Port

_APPLIED = (
    "Say what really reached the plant, if that was not the last action: manual mode, a clamp, an "
    "override. Call it before the next step."
)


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
    step, upper, units = source.step, name.upper(), about.get("units", {})
    observations = _entries(observed_ports(step), about.get("observation_names"), units)
    for place in about.get("constant_observations", ()):
        observations[place] = observations[place][0], "ignored: it never changed in training"
    actions = _entries({"action": step.outputs["action"]}, about.get("action_names"), units)
    sizes = {"OBSERVATION": len(observations), "ACTION": len(actions)}
    sizes |= {"ESTIMATE": len(step.estimated)} if step.estimated else {}
    defined = [f"#define {upper}_{what}_SIZE {size}" for what, size in sizes.items()]
    if seconds := about.get("sample_seconds"):
        defined.append(f"#define {upper}_SAMPLE_SECONDS {literal(float(seconds))}")
    modes = ", ".join(f"{upper}_{each.upper()}" for each in MODES)
    fields = [f"    float memory[{step.inputs['memory'].size}];"]
    if "noise" in step.inputs:
        fields.append("    unsigned long seed; /* set it after a reset for other draws */")
    parts = [
        _comment(_overview(source, name, about)),
        f"#ifndef QUICKSTUDY_{upper}_H\n#define QUICKSTUDY_{upper}_H",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "\n".join(defined),
        "\n".join(["typedef struct {", *fields, f"}} {name}_state;"]),
        _comment(["Forget everything. Call it first, and for a new plant. Not for an episode."])
        + f"\nvoid {name}_reset({name}_state *state);",
        _comment(_step_manual(source, observations, actions, about)) + f"\n{step_signature(name)};",
        f"enum {{ {modes} }};",
        f"{_comment(_supervise_manual(name))}\n{supervise_signature(name)};",
        f"{_comment([_APPLIED])}\n{applied_signature(name)};",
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
        f"{source.stack_bytes} bytes of stack, also in the self-test."
    )


def _overview(source: Source, name: str, about: Mapping[str, Any]) -> list[str]:
    seconds = about.get("sample_seconds")
    rate = f"every {seconds:g} s" if seconds else "at the simulator's rate"
    lines = [
        f"A controller for {about['env']}, trained by quickstudy's {about['algorithm']} on "
        f"episodes of {about['horizon']} steps. Call it {rate}.",
        "",
        f"    {name}_state state;",
        f"    {name}_reset(&state);",
        f"    if ({name}_step(&state, observation, reward, first, action)) raise_an_alarm();",
        "",
    ]
    if about["trained_on"]:
        lines.append("It was trained on these conditions. Nothing is known of it on others.")
        lines += [*(f"    {key} = {text}" for key, text in about["trained_on"].items()), ""]
    if specified := about.get("specifications"):
        lines += ["It was trained to these specifications.", *(f"    {x}" for x in specified), ""]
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
    source: Source,
    observations: Sequence[tuple[str, str]],
    actions: Sequence[tuple[str, str]],
    about: Mapping[str, Any],
) -> list[str]:
    safe = ", ".join(f"{x:.7g}" for x in about["safe_action"])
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
        f"returns 1 and repeats the last action. Before any good step, and from the {MISSES}th bad "
        f"one in a row, it gives the safe action: {safe}.",
    ]


def _supervise_manual(name: str) -> list[str]:
    causes = (
        "the learned controller",
        "the fallback, since enabled is 0; the controller only watches",
        "the fallback, since an input was unusable",
        "the fallback, since a sensor froze or the plant is unlike any in training",
        "the fallback, since an observation broke a limit",
    )
    return [
        f"Call this in place of {name}_step, with what your own controller would do as the "
        "fallback. It returns who is in control.",
        "",
        *(
            f"    {f'{name}_{x}'.upper():{len(name) + 13}}{y}"
            for x, y in zip(MODES, causes, strict=True)
        ),
        "",
        "Control passes in either direction without a bump, and returns by itself once the cause "
        f"has been gone for a while. If the fallback is unusable too, it acts as {name}_step does.",
    ]


def _entries(
    ports: Mapping[str, Port], names: Sequence[str] | None, units: Mapping[str, str]
) -> list[tuple[str, str]]:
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
    named = ((own.get(n, name), bounds) for n, (name, bounds) in enumerate(entries))
    return [(name, f"{bounds} {units.get(name, '')}".rstrip()) for name, bounds in named]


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
