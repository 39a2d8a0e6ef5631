"""A controller's .c file with its self-test, and the flash and RAM that it needs."""

import dataclasses
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.spaces import ActionSpace, Box, Choices
from quickstudy.export.c.loops import function_body
from quickstudy.export.c.operators import HELPERS, evaluated
from quickstudy.export.c.storage import Body, Storage, as_written, literal
from quickstudy.export.guard import BAD_INPUT
from quickstudy.export.step import Step, build_step
from quickstudy.export.wiring import Port, Wiring
from quickstudy.learning.normalizer import Normalizer, find_normalizer

STEPS, SECOND_EPISODE = 6, 4  # of the self-test
MULTIPLIER, INCREMENT = 1664525, 1013904223  # of the C's random numbers (Press et al. 1992)

# Bytes of a Cortex-M4's code, with newlib's maths. They err on the high side of gcc -O2.
_FIXED_CODE, _LOOP_CODE, _ENTRY_CODE, _CALLS_STACK = 4000, 14, 9, 256

_UNSUPERVISED = ("fallback", "applied", "enabled", "supervises")  # a plain step ignores them

_BITS = """\
static unsigned long bits_of(float x) {
    volatile union { float number; unsigned short_bits; unsigned long long_bits; } same;
    same.number = x;
    return sizeof(unsigned) == sizeof(float) ? same.short_bits : same.long_bits;
}"""

_DRAW = """\
float noise[{size}];
unsigned long seed = state->seed;
for (int i = 0; i < {size}; i++) {{
    seed = (seed * {multiplier}UL + {increment}UL) & 0xffffffffUL;
    noise[i] = (float)(seed >> 8) / 16777216.0f;
}}"""

_ADVANCE = """\
static int advance({name}_state *state, const float *observation, const float *scalars,
                   const float *fallback, float *action)"""

_SELF_TEST = """\
int {name}_self_test(void) {{
    {name}_state state;
    float action[{actions}];
{checksum}    {name}_reset(&state);
    for (int n = 0; n < {steps}; n++) {{
        const float *row = &recorded[n * {width}], *wanted = row + {observations} + 1;
        const int first = n == 0 || n == {second};
        if ({name}_step(&state, row, row[{observations}], first, action)) return 1;
        for (int i = 0; i < {actions}; i++)
            if (fabsf(action[i] - wanted[i]) > tolerances[i]) return 1;
    }}
    return 0;
}}"""

_CHECKSUM = """\
    unsigned long sum = 0;
    for (long i = 0; i < {size}; i++) sum = (sum * 31 + bits_of(weights[i])) & 0xffffffffUL;
    if (sum != {expected}UL) return 1;
"""


class Source(NamedTuple):
    text: str  # all but the includes
    step: Step
    flash_bytes: int
    state_bytes: int
    stack_bytes: int


def build_source(wiring: Wiring, name: str) -> Source:
    seat = dataclasses.replace(wiring.seat, action=_within_float32(wiring.seat.action))
    step, storage = build_step(wiring._replace(seat=seat, agents=(seat,)), for_c=True), Storage()
    rows, examples = _self_test_steps(step, wiring.actor)
    size, draws = step.inputs["memory"].size, "noise" in step.inputs

    scalars = ("reward", "first", "enabled", "supervises")
    places = {name: ("scalars", n) for n, name in enumerate(scalars)}
    places |= {"memory": ("state->memory", 0), "applied": ("action", 0)}
    observations = 0
    for port_name, port in observed_ports(step).items():
        places[port_name], observations = ("observation", observations), observations + port.size
    inputs = {k: storage.given(*places.get(k, (k, 0)), x.shape) for k, x in step.inputs.items()}

    def body(**arrays: str) -> Body:
        outputs = {k: storage.given(x, 0, step.outputs[k].shape) for k, x in arrays.items()}
        return function_body(storage, step.graph.nodes_for(list(arrays)), examples, inputs, outputs)

    state = f"{name}_state *state"
    acting = body(action="action", next_memory="state->memory", mode="mode")
    before, after = ["long mode[1];"], ["(void)observation;", "return (int)mode[0];"]
    reset = [f"for (int i = 0; i < {size}; i++) state->memory[i] = 0.0f;"]
    if draws:
        numbers = {"multiplier": MULTIPLIER, "increment": INCREMENT}
        before += _DRAW.format(size=step.inputs["noise"].size, **numbers).splitlines()
        after.insert(0, f"if (mode[0] != {BAD_INPUT}) state->seed = seed;")
        reset.append("state->seed = 0;")
    functions = {
        f"void {name}_reset({state})": reset,
        _ADVANCE.format(name=name): [*before, *acting.lines, *after],
        step_signature(name): [
            "const float scalars[4] = {reward, first ? 1.0f : 0.0f, 1.0f, 0.0f};",
            f"const float fallback[{step.inputs['fallback'].size}] = {{0.0f}};",
            "return advance(state, observation, scalars, fallback, action) != 0;",
        ],
        supervise_signature(name): [
            "const float scalars[4] = {reward, 0.0f, enabled ? 1.0f : 0.0f, 1.0f};",
            "return advance(state, observation, scalars, fallback, action);",
        ],
        applied_signature(name): body(told_memory="state->memory").lines,
    }
    if "estimate" in step.outputs:
        lines = body(estimate="mean", estimate_std="std").lines
        functions[f"void {name}_estimate(const {state}, float *mean, float *std)"] = lines
    if "unfamiliar" in step.outputs:
        lines = ["long result[1];", *body(unfamiliar="result").lines, "return (int)result[0];"]
        functions[f"int {name}_unfamiliar(const {state})"] = lines

    code = "\n\n".join(
        f"{signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "}"
        for signature, lines in functions.items()
    )
    tolerances = _tolerances(seat.action, rows[:, observations + 1 :])
    tables: dict[str, Sequence[float]] = {k: x for k, x in storage.tables.items() if x}
    tables |= {"recorded": as_written(rows).ravel().tolist(), "tolerances": tolerances.tolist()}
    parts = [
        *(_table(array, values) for array, values in tables.items()),
        _BITS,
        *(text for helper, text in HELPERS.items() if re.search(rf"\b{helper}\(", code)),
        code,
        _self_test(name, tables, observations),
    ]
    flash = 4 * sum(map(len, tables.values())) + _FIXED_CODE
    flash += _LOOP_CODE * code.count("for (") + _ENTRY_CODE * code.count("[")
    stack = acting.stack_bytes + 4 * examples["noise"].size + _CALLS_STACK
    stack += 4 * (size + draws + 2 * len(tolerances))  # the self-test has a state of its own
    return Source("\n\n".join(parts) + "\n", step, flash, 4 * (size + draws), stack)


def step_signature(name: str) -> str:
    inputs = "const float *observation, float reward, int first"
    return f"int {name}_step({name}_state *state, {inputs}, float *action)"


def supervise_signature(name: str) -> str:
    start = f"int {name}_supervise("
    first, second = "const float *observation, float reward", "const float *fallback, int enabled"
    return f"{start}{name}_state *state, {first},\n{' ' * len(start)}{second}, float *action)"


def applied_signature(name: str) -> str:
    return f"void {name}_applied({name}_state *state, const float *action)"


def observed_ports(step: Step) -> dict[str, Port]:
    """What the C's `observation` holds, in order."""
    return {k: x for k, x in step.inputs.items() if x.path[0] in ("observation", "action_mask")}


def _self_test_steps(step: Step, actor: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Rows of observation, reward and action, and an example of every value in the graph.

    The inputs are typical of training, so that no layer is saturated.
    """
    rng, ports, rows, random = np.random.default_rng(0), observed_ports(step), [], 0
    nodes, memory = step.graph.nodes_for(list(step.outputs)), np.zeros(step.inputs["memory"].size)
    observations, rewards = find_normalizer(actor), find_normalizer(actor, ["rewards"])
    for number in range(STEPS):
        feed: dict[str, Any] = {"memory": memory, "first": number in (0, SECOND_EPISODE)}
        feed |= {x: np.zeros(step.inputs[x].shape) for x in _UNSUPERVISED}
        start = 0
        for name, port in ports.items():
            feed[name] = _typical(port, observations, start, rng)
            start += port.space.size if port.space else 0
        feed["reward"] = _typical(Port((), (), float, Box((), (), (), "")), rewards, 0, rng)
        feed["noise"] = []
        for _ in range(step.inputs["noise"].size if "noise" in step.inputs else 0):
            random = (random * MULTIPLIER + INCREMENT) % 2**32
            feed["noise"].append((random >> 8) / 2**24)
        feed = {name: np.asarray(value, np.float32) for name, value in feed.items()}
        values = evaluated(nodes, step.graph.constants | feed)
        memory = values["next_memory"]
        rows.append(np.concatenate([values[x].ravel() for x in (*ports, "reward", "action")]))
    return np.array(rows), values


def _typical(port: Port, scale: Normalizer | None, start: int, rng: np.random.Generator) -> Any:
    if port.space is None or "action_mask" in port.path:
        return np.ones(port.shape)
    if isinstance(port.space, Choices):
        return (rng.integers(port.space.counts) + port.space.starts).reshape(port.shape)
    values, span = 0.3 * rng.standard_normal(port.size), slice(start, start + port.size)
    if scale is not None and span.stop <= len(scale.mean):
        values = scale.mean[span] + values * np.sqrt(scale.variance[span])
    return np.reshape(values, port.shape)


def _self_test(name: str, tables: Mapping[str, Sequence[float]], observations: int) -> str:
    """The checksum finds a damaged weight that the recorded steps happen not to use."""
    weights, total = np.array(tables.get("weights", ()), np.float32), 0
    for bits in weights.view(np.uint32).tolist():
        total = (total * 31 + bits) % 2**32
    is_exact = len(weights) and not np.isnan(weights).any()
    return _SELF_TEST.format(
        name=name,
        checksum=_CHECKSUM.format(size=len(weights), expected=total) if is_exact else "",
        steps=STEPS,
        second=SECOND_EPISODE,
        width=len(tables["recorded"]) // STEPS,
        observations=observations,
        actions=len(tables["tolerances"]),
    )


def _table(array: str, values: Sequence[float]) -> str:
    kind = "long" if array == "integers" else "float"
    texts = [literal(value) + "," for value in values]
    lines: Iterable[str] = (" ".join(texts[n : n + 6]) for n in range(0, len(texts), 6))
    rows = textwrap.indent("\n".join(lines), "    ")
    return f"static const {kind} {array}[{len(values)}] = {{\n{rows}\n}};"


def _tolerances(space: ActionSpace, actions: np.ndarray) -> np.ndarray:
    """A ten-thousandth of the range, and what float32 loses at the action's size."""
    if not isinstance(space, Box):
        return np.zeros(len(space.counts), np.float32)
    ends = space.legal(np.array([[-1.0], [1.0]]).repeat(space.size, 1))
    ranges = np.ptp(ends.astype(float), axis=0).ravel()  # a small integer type would overflow
    return as_written(1e-4 * ranges + 1e-6 * np.abs(actions).max(axis=0))


def _within_float32(space: ActionSpace) -> ActionSpace:
    """The space, with its bounds rounded inwards to float32."""
    if not isinstance(space, Box):
        return space
    with np.errstate(over="ignore"):
        low, high = np.array(space.low, np.float32), np.array(space.high, np.float32)
    low = np.where(low < np.array(space.low), np.nextafter(low, np.inf), low)
    high = np.where(high > np.array(space.high), np.nextafter(high, -np.inf), high)
    return dataclasses.replace(space, low=tuple(low.tolist()), high=tuple(high.tolist()))
