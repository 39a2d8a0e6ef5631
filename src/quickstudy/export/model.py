"""One step of a controller as an ONNX model that describes itself."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from jaxtyping import Array, Float, PRNGKeyArray, Shaped
from onnx import ModelProto, helper

from quickstudy.agents.controller import masked_percept
from quickstudy.core.errors import InputError
from quickstudy.core.spaces import space_to_json
from quickstudy.export.graph import IR_VERSION, OPSET, Graph, Tensor, onnx_type
from quickstudy.export.memory import PackedMemory
from quickstudy.export.noise import Entropy, feed_draws
from quickstudy.export.ports import MEANINGS, Path, Port, port_names
from quickstudy.export.translation import translate
from quickstudy.export.wiring import Wiring, own_observation
from quickstudy.sampling.run_keys import run_key

FORMAT_VERSION = 1

_REWARD, _FIRST = Port(("reward",), (), np.float32), Port(("first",), (), bool)


def build_model(wiring: Wiring, about: Mapping[str, Any]) -> ModelProto:
    """`about` joins the description in the model's metadata."""
    actor = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, wiring.actor)
    wiring, memory = wiring._replace(actor=actor), PackedMemory(actor.initial_memory())
    inputs, outputs = [*wiring.inputs(), _REWARD, _FIRST], wiring.outputs()
    if memory.size > 1:
        inputs.append(Port(("memory",), (memory.size,), np.float32))
        outputs.append(Port(("next_memory",), (memory.size,), np.float32))
    names = port_names([*(port.path for port in (*inputs, *outputs)), ("noise",)])

    def step(
        values: list[Array], key: PRNGKeyArray
    ) -> tuple[Shaped[Array, " action"], Float[Array, " packed"]]:
        given = {port.path: value for port, value in zip(inputs, values, strict=True)}
        return _step(wiring, memory, given, key)

    graph = Graph()
    values = [_as_jax_takes_it(graph, names[port.path], port) for port in inputs]
    action, packed = translate(graph, step, values, Entropy(run_key(0, "control")))
    with jax.enable_x64(True):  # float32 may round a float64 bound to a value outside it
        results = [*translate(graph, wiring.legal, action), packed]
    for port, result in zip(outputs, results, strict=False):
        graph.node("Cast", result, to=onnx_type(port.dtype), to_name=names[port.path])

    last = [names[port.path] for port in outputs]
    needed = graph.needed_for(last)
    inputs = [x for x in inputs if x not in (_REWARD, _FIRST) or names[x.path] in needed]
    if size := feed_draws(graph, "noise", needed):
        inputs.append(Port(("noise",), (size,), np.float32))
    nodes, constants = graph.parts(graph.needed_for(last))
    taken, given = ([_declared(names[x.path], x) for x in ports] for ports in (inputs, outputs))
    model = helper.make_model(
        helper.make_graph(nodes, "controller", taken, given, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="quickstudy",
        producer_version=metadata.version("quickstudy"),
        doc_string="One step of a controller. The metadata's entry quickstudy describes it.",
    )
    description = {
        "format_version": FORMAT_VERSION,
        **about,
        **_spaces(wiring),
        "inputs": {names[port.path]: _described(port) for port in inputs},
        "outputs": {names[port.path]: _described(port) for port in outputs},
    }
    helper.set_model_props(model, {"quickstudy": json.dumps(description, default=str)})
    _require_runs(model, {names[x.path]: np.zeros(x.shape, x.dtype) for x in inputs})
    return model


def _step(
    wiring: Wiring, packing: PackedMemory, given: Mapping[Path, Array], key: PRNGKeyArray
) -> tuple[Shaped[Array, " action"], Float[Array, " packed"]]:
    memory, first = wiring.actor.initial_memory(), given[_FIRST.path]
    if ("memory",) in given:
        memory, is_new = packing.unpack(given["memory",])
        first |= is_new
    obs, mask = wiring.perceive(given)
    percept = masked_percept(wiring.seat.action, obs, given[_REWARD.path], first, mask)
    action, memory, _ = wiring.actor.act(memory, percept, key)
    return action, packing.pack(memory)


def _as_jax_takes_it(graph: Graph, name: str, port: Port) -> Tensor:
    if port.dtype == np.int64:
        return Tensor(graph.cast(name, np.int32), port.shape, np.dtype(np.int32))
    return Tensor(name, port.shape, np.dtype(port.dtype))


def _declared(name: str, port: Port) -> Any:
    meaning = MEANINGS[port.path[0]]
    return helper.make_tensor_value_info(name, onnx_type(port.dtype), port.shape, meaning)


def _described(port: Port) -> dict[str, Any]:
    dtype, meaning = np.dtype(port.dtype).name, MEANINGS[port.path[0]]
    return {"path": port.path, "shape": port.shape, "dtype": dtype, "meaning": meaning}


def _spaces(wiring: Wiring) -> dict[str, Any]:
    spaces = [
        {
            "observation_space": space_to_json(own_observation(agent)),
            "action_space": space_to_json(agent.action),
        }
        for agent in wiring.agents
    ]
    if not wiring.is_central:
        return spaces[0]
    return {
        "agents": [{"name": x.name} | own for x, own in zip(wiring.agents, spaces, strict=True)]
    }


def _require_runs(model: ModelProto, inputs: Mapping[str, np.ndarray]) -> None:
    """A user's actor may apply an operator to a dtype for which the runtime has no kernel."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    content = model.SerializeToString()
    try:
        onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(None, inputs)
    except Exception as error:  # its errors have no common class
        raise InputError(
            f"This actor cannot be exported: ONNX Runtime says {' '.join(str(error).split())}. "
            "Compute in float32 and int32, or use the controller from Python."
        ) from error
