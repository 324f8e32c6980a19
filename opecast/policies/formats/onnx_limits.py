"""Bounding the time and memory that an ONNX graph can use."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opecast.policies.isolation import finishes_within_limits
from opecast.utilities.errors import InputError

# A graph is run on at most `BATCH_ROW_COUNT` rows at once, and must finish them within these limits.
BATCH_ROW_COUNT, TIMEOUT_SECONDS, MAX_BYTES = 256, 5, 2**31
# A graph that computes fewer values than this for such a batch needs no trial.
_SMALL_VALUE_COUNT = 2**22
# The inputs of each operator whose values set the size of its output.
_SIZE_INPUTS = {"ConstantOfShape": slice(1), "Range": slice(3), "Resize": slice(2, 4)} | dict.fromkeys(
    ("Expand", "Tile", "Pad", "OneHot"), slice(1, 2)
)


def check_fixed_work(nodes: Iterable[Any], input_name: str) -> None:
    """Refuse a graph whose amount of work depends on the observed values, which no trial could bound."""
    variable_names = {input_name}
    for node in nodes:
        if node.op_type == "Loop":
            raise InputError("it holds a Loop, which may never end; a policy must be a feed-forward graph")
        if variable_names.intersection(node.input[_SIZE_INPUTS.get(node.op_type, slice(0))]):
            raise InputError(
                f"the size of its {node.op_type} node depends on the observations, and has no limit"
            )
        if node.op_type not in ("Shape", "Size") and variable_names.intersection(node.input):
            variable_names.update(filter(None, node.output))


def check_work(model: Any, entry: Any, function: Callable) -> None:
    """Refuse a graph that exceeds the limits. `entry` is its input, and `function` runs it on an array."""
    shape = [axis.dim_value or 1 for axis in entry.type.tensor_type.shape.dim]
    if _count_values(model, entry.name) > _SMALL_VALUE_COUNT:
        arguments = function, (BATCH_ROW_COUNT, *(shape[1:] or shape))
        if not finishes_within_limits(_try_graph, [arguments], TIMEOUT_SECONDS, MAX_BYTES):
            raise InputError(
                f"it needs more than the limit of {TIMEOUT_SECONDS} seconds or {MAX_BYTES // 2**30} GiB "
                f"for {BATCH_ROW_COUNT} observations"
            )


def _count_values(model: Any, input_name: str) -> float:
    """Return the total size of the nodes' outputs for one batch, or infinity if shape inference cannot tell."""
    import onnx

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.ClearField("value_info")
    for output in copy.graph.output:
        output.type.tensor_type.ClearField("shape")
    axes = next(entry for entry in copy.graph.input if entry.name == input_name).type.tensor_type.shape.dim
    call_count = BATCH_ROW_COUNT
    if len(axes) > 1 and not axes[0].dim_value:
        axes[0].dim_value, call_count = BATCH_ROW_COUNT, 1
    graph = onnx.shape_inference.infer_shapes(copy, data_prop=True).graph
    sizes = {
        value.name: math.prod(axis.dim_value or math.inf for axis in value.type.tensor_type.shape.dim)
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }
    if copy.functions or any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return math.inf
    return call_count * sum(abs(sizes.get(name, math.inf)) for node in graph.node for name in node.output)


def _try_graph(function: Callable, shape: tuple[int, ...]) -> None:
    rows = np.zeros(shape, np.float32)
    try:
        function(rows)
    except Exception as error:
        # Any other failure is reported with its cause when the policy is loaded.
        if isinstance(error, MemoryError) or "alloc" in str(error):
            raise
