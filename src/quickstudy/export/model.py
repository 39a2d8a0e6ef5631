"""One step of a controller as an ONNX model that describes itself, for one plant or a fleet."""

import json
import math
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from onnx import ModelProto, helper, numpy_helper, shape_inference

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import space_to_json
from quickstudy.export.graph import Graph, Node, stored_dtype
from quickstudy.export.step import Step, build_step
from quickstudy.export.wiring import MEANINGS, Port, Wiring, own_observation

FORMAT_VERSION = 1
_OPSET, _IR_VERSION = 18, 8

# Where each operator takes its axes: the name of an attribute, or the index of an input.
_AXES: dict[str, str | int] = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "ScatterElements"), "axis"),
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), 1),
    "CumSum": 1,
    "Slice": 3,
    "Unsqueeze": 1,
}


def build_model(wiring: Wiring, about: Mapping[str, Any], batch: bool = False) -> ModelProto:
    """`about` joins the description in the model's metadata."""
    step = build_step(wiring)
    model = _model(step, [])
    if batch:
        inferred = shape_inference.infer_shapes(model, data_prop=True).graph
        shapes = {
            each.name: [size.dim_value for size in each.type.tensor_type.shape.dim]
            for each in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        fleet = _Fleet(step.graph, list(step.inputs), shapes)
        for node in step.graph.nodes_for(list(step.outputs)):
            fleet.add(node, is_output=node.output in step.outputs)
        model = _model(step._replace(graph=fleet.graph), ["batch"])
    description = {
        "format_version": FORMAT_VERSION,
        **about,
        **_spaces(wiring),
        "batch": batch,
        "estimated": step.estimated,
        "inputs": {name: _described(port) for name, port in step.inputs.items()},
        "outputs": {name: _described(port) for name, port in step.outputs.items()},
    }
    helper.set_model_props(model, {"quickstudy": json.dumps(description, default=str)})
    zeros = {name: np.zeros((2,) * batch + x.shape, x.dtype) for name, x in step.inputs.items()}
    _require_runs(model, zeros)
    return model


def _model(step: Step, leading: Sequence[str]) -> ModelProto:
    graph = step.graph
    nodes = [x for node in graph.nodes_for(list(step.outputs)) for x in _portable(graph, node)]
    read = {name for node in nodes for name in node.inputs}
    constants = [numpy_helper.from_array(x, k) for k, x in graph.constants.items() if k in read]
    graph_inputs, graph_outputs = (
        [
            helper.make_tensor_value_info(
                name, _type(port.dtype), [*leading, *port.shape], MEANINGS[port.path[0]]
            )
            for name, port in ports.items()
        ]
        for ports in (step.inputs, step.outputs)
    )
    protos = [
        # ONNX Runtime 1.20 names the nodes that it fuses after these, and refuses two alike.
        helper.make_node(kind, inputs, [output], name=output, **attributes)
        for kind, inputs, output, attributes in nodes
    ]
    return helper.make_model(
        helper.make_graph(protos, "controller", graph_inputs, graph_outputs, constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="quickstudy",
        producer_version=metadata.version("quickstudy"),
        doc_string="One step of a controller. The metadata's entry quickstudy describes it.",
    )


def _portable(graph: Graph, node: Node) -> list[Node]:
    if node.kind == "Cast":
        return [node._replace(attributes={"to": _type(node.attributes["to"])})]
    if node.kind == "IsFinite":
        # Few runtimes have IsNaN and IsInf, and OpenVINO 2026.5 would take Abs in place.
        (x,), (low, high) = node.inputs, (graph.name_of(np.float32(y)) for y in (-np.inf, np.inf))
        sides = [
            Node("Less", pair, f"{node.output}_{pair[0]}", {}) for pair in ([low, x], [x, high])
        ]
        return [*sides, Node("And", [each.output for each in sides], node.output, {})]
    return [node]


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(stored_dtype(dtype))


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


class _Fleet:
    """Rewrites a graph so that every value but the constants gains a leading batch axis.

    `vmap` would fix the size of that axis. `shapes` are those of the unbatched graph.
    """

    def __init__(
        self, single: Graph, inputs: Sequence[str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self.graph, self._constants = Graph(), single.constants
        self._shapes = {name: x.shape for name, x in single.constants.items()} | dict(shapes)
        self._names = {name: name for name in inputs}
        self._size = self.graph.node("Slice", self.graph.node("Shape", inputs[0]), [0], [1], [0])

    def add(self, node: Node, is_output: bool) -> None:
        if is_output:
            whole = self._with_axis(node.inputs[0])
            self._names[node.output] = self.graph.cast(whole, node.attributes["to"], node.output)
        else:
            self._names[node.output] = self._rewritten(node)

    def _rewritten(self, node: Node) -> str:
        kind, inputs, output, attributes = node
        graph, shape = self.graph, list(self._shapes[output])
        varies = [name not in self._constants for name in inputs]
        if kind == "Reshape":
            return graph.reshape(self._with_axis(inputs[0]), [-1, *shape])
        if kind in ("Expand", "Tile"):
            sizes = self._constants[inputs[1]].tolist()
            return graph.node(kind, self._with_axis(inputs[0]), [1, *sizes])
        if kind == "Transpose":
            order = [0, *(axis + 1 for axis in attributes["perm"])]
            return graph.node(kind, self._with_axis(inputs[0]), perm=order)
        if kind == "Conv":
            if varies[1]:
                raise InputError("This actor computes a convolution's kernel. Leave out --batch.")
            images = graph.reshape(self._with_axis(inputs[0]), [-1, *self._shapes[inputs[0]][1:]])
            found = graph.node(kind, images, self._constants[inputs[1]], **attributes)
            return graph.reshape(found, [-1, *shape])
        if kind == "Gather" and varies[1]:  # from a vector
            places = graph.reshape(self._with_axis(inputs[1]), [-1, math.prod(shape)])
            found = graph.node("GatherElements", self._with_axis(inputs[0]), places, axis=1)
            return graph.reshape(found, [-1, *shape])
        if kind in _AXES:
            return self._along_next_axis(node)
        rank = 0 if kind == "MatMul" else len(shape)
        return graph.node(kind, *(self._broadcasting(name, rank) for name in inputs), **attributes)

    def _along_next_axis(self, node: Node) -> str:
        kind, inputs, _, attributes = node
        count = len(inputs) if kind in ("Concat", "ScatterElements") else 1
        operands: list[Any] = [
            *map(self._with_axis, inputs[:count]),
            *(self._constants[x] for x in inputs[count:]),
        ]
        if isinstance(place := _AXES[kind], int):
            operands[place] = operands[place] + 1
        else:
            attributes = attributes | {place: attributes.get(place, 0) + 1}
        return self.graph.node(kind, *operands, **attributes)

    def _broadcasting(self, name: str, rank: int) -> str:
        """The operand, padded to this rank after the batch axis, so that batch axes align."""
        if name in self._constants:
            return self.graph.name_of(self._constants[name])
        shape = self._shapes[name]
        if len(shape) >= rank:
            return self._names[name]
        return self.graph.reshape(self._names[name], [-1, *[1] * (rank - len(shape)), *shape])

    def _with_axis(self, name: str) -> str:
        """The value with the batch axis, even if it is a constant."""
        if name not in self._constants:
            return self._names[name]
        constant, size = self._constants[name], self._size
        if constant.ndim:
            size = self.graph.node("Concat", size, list(constant.shape), axis=0)
        return self.graph.node("Expand", constant[None], size)
