"""Replacing an ONNX graph's random operators by inputs, since ONNX Runtime cannot reseed a session."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
)
# An operator reads its input cyclically, so values repeat only if it needs more than this many for each row.
_VALUES_PER_ROW, _EXTRA_VALUE_COUNT = 128, 1021


class NoiseInput(NamedTuple):
    """An input that supplies `location + scale * noise` in place of the random `operator`."""

    name: str
    operator: str
    location: float
    scale: float

    def draw(self, row_count: int, central: bool) -> np.ndarray:
        """Sample from NumPy's global generator. `central` selects the mode, which uniform noise lacks."""
        size = _VALUES_PER_ROW * row_count + _EXTRA_VALUE_COUNT
        if central and "Uniform" not in self.operator:
            return np.full(size, 0.5 if self.operator == "Bernoulli" else self.location, np.float32)
        if self.operator == "Multinomial":
            return np.random.gumbel(size=size).astype(np.float32)
        noise = np.random.standard_normal(size) if "Normal" in self.operator else np.random.random(size)
        return (self.location + self.scale * noise).astype(np.float32)


def list_nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes of a graph and of its subgraphs, in order."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from list_nodes(attribute.g)


def replace_random_operators(model: Any) -> tuple[Any, list[NoiseInput]]:
    """Return the model with an input for each random operator, and those inputs."""
    import onnx.inliner

    graphs = model.graph, *model.functions
    if not any(node.op_type in _OPERATORS for graph in graphs for node in list_nodes(graph)):
        return model, []
    if any(not entry.domain and entry.version < 11 for entry in model.opset_import):
        model = onnx.version_converter.convert_version(model, 11)  # the first with Range
    model = onnx.inliner.inline_local_functions(model)
    inputs: list[NoiseInput] = []
    _replace_nodes(model.graph, inputs)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(entry.name, onnx.TensorProto.FLOAT, [None]) for entry in inputs
    )
    return model, inputs


def _replace_nodes(graph: Any, inputs: list[NoiseInput]) -> None:
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _replace_nodes(attribute.g, inputs)
        nodes += _build_replacement(node, inputs) if node.op_type in _OPERATORS else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _build_replacement(node: Any, inputs: list[NoiseInput]) -> list[Any]:
    from onnx import TensorProto, helper, numpy_helper

    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    low, name = settings.get("low", 0.0), f"opecast_noise_{len(inputs)}"
    scale = settings.get("scale", settings.get("high", 1.0) - low)
    inputs.append(NoiseInput(name, node.op_type, settings.get("mean", low), scale))
    nodes: list[Any] = []

    def add_node(operator: str, *arguments: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, arguments, [f"{name}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_constant(value: Any) -> str:
        return add_node("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    shape = add_node("Shape", node.input[0]) if node.input else add_constant(settings["shape"])
    indices = add_node("Range", add_constant(0), add_node("ReduceProd", shape, keepdims=0), add_constant(1))
    values = add_node(
        "Reshape", add_node("Gather", name, add_node("Mod", indices, add_node("Size", name))), shape
    )
    dtype = TensorProto.FLOAT
    if node.op_type == "Multinomial":  # the Gumbel-max trick
        values, dtype = add_node("ArgMax", add_node("Add", node.input[0], values), axis=1), TensorProto.INT32
    elif node.op_type == "Bernoulli":
        values = add_node("Less", values, node.input[0])
    return [*nodes, helper.make_node("Cast", [values], node.output, to=settings.get("dtype", dtype))]
