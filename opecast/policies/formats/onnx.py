"""ONNX graphs, run by ONNX Runtime on the CPU."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opecast.policies.formats.onnx_limits import BATCH_ROW_COUNT, check_fixed_work, check_work
from opecast.policies.formats.onnx_noise import NoiseInput, list_nodes, replace_random_operators
from opecast.policies.sources import check_unpacked_size
from opecast.utilities.errors import InputError, import_extra

_INPUT_DTYPES = {"double": np.float64, "float16": np.float16, "uint8": np.uint8, "int64": np.int64}


class OnnxFunction:
    """A graph from observations to actions. Outputs after the first are ignored."""

    def __init__(self, graph: bytes, row_by_row: bool, noise_inputs: list[NoiseInput]) -> None:
        self._graph, self._row_by_row, self._noise_inputs = graph, row_by_row, noise_inputs

    def __reduce__(self) -> tuple:
        return OnnxFunction, (self._graph, self._row_by_row, self._noise_inputs)

    @cached_property
    def session(self) -> Any:
        # ONNX Runtime reports to Microsoft by default. The variable must be set before the import.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = import_extra("onnxruntime", "onnx")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return runtime.InferenceSession(self._graph, options, ["CPUExecutionProvider"], enable_fallback=False)

    def __call__(self, observations: Any, central: bool = False) -> np.ndarray:
        entry, output = self.session.get_inputs()[0], self.session.get_outputs()[0]
        rows = np.asarray(observations).astype(_INPUT_DTYPES.get(entry.type[len("tensor(") : -1], np.float32))
        if entry.shape and isinstance(entry.shape[-1], int) and entry.shape[-1] != rows.shape[-1]:
            raise InputError(f"it takes observations of size {entry.shape[-1]}")

        def run_batch(batch: np.ndarray, row_count: int) -> np.ndarray:
            noise = {source.name: source.draw(row_count, central) for source in self._noise_inputs}
            return self.session.run([output.name], {entry.name: batch, **noise})[0]

        if self._row_by_row:
            return np.stack(
                [run_batch(row, 1).ravel() for row in (rows if len(entry.shape) == 1 else rows[:, None])]
            )
        batches = np.array_split(rows, math.ceil(len(rows) / BATCH_ROW_COUNT))
        return np.concatenate([run_batch(batch, len(batch)) for batch in batches])


def read_onnx(path: Path) -> OnnxFunction:
    onnx = import_extra("onnx", "onnx")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    external = [
        part for part in _walk_messages(model) if isinstance(part, onnx.TensorProto) and part.data_location
    ]
    _check_weight_files(path, external)
    for tensor in external:
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.resolve().parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
        tensor.ClearField("external_data")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [entry.name for entry in model.graph.input if entry.name not in weights]
    if len(inputs) != 1:
        raise InputError(
            f"it has {len(inputs)} inputs; a policy has one, the observations, and no recurrent state"
        )
    check_fixed_work(
        (node for graph in (model.graph, *model.functions) for node in list_nodes(graph)), inputs[0]
    )
    model, noise_inputs = replace_random_operators(model)
    entry = next(entry for entry in model.graph.input if entry.name == inputs[0])
    axes = entry.type.tensor_type.shape.dim
    function = OnnxFunction(
        model.SerializeToString(), len(axes) == 1 or bool(axes and axes[0].dim_value), noise_inputs
    )
    check_work(model, entry, function)
    function.session  # noqa: B018  A graph that cannot run is refused now.
    # A random operator with a fixed shape would give every row of a batch the same noise.
    if len(axes) != 2 or axes[0].dim_value != 1 or noise_inputs:
        return function

    # Most graphs exported from one example row work on any number of rows, which is far faster.
    axes[0].dim_param = "batch"
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    batched = OnnxFunction(model.SerializeToString(), False, [])
    probe = np.random.default_rng(0).normal(size=(16, axes[1].dim_value))
    with suppress(Exception):
        check_work(model, entry, batched)
        if np.allclose(batched(probe).reshape(len(probe), -1), function(probe), atol=1e-5):
            return batched
    return function


def _walk_messages(message: Any) -> Iterator[Any]:
    """Every part of a protobuf message, at any depth: tensors also occur in attributes and subgraphs."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _walk_messages(part)


def _check_weight_files(path: Path, tensors: list[Any]) -> None:
    """torch puts the weights in a second file. It must lie in the graph's own directory."""
    directory, size = path.resolve().parent, 0
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = (directory / entries["location"]).resolve()
        if not file.is_relative_to(directory):
            raise InputError(
                f"its weights point to {entries['location']}, outside its directory, which is never read"
            )
        if not file.is_file():
            raise InputError(f"its weights are in {file}, which is missing")
        size += max(int(entries.get("length", 0)), 0) or file.stat().st_size
    check_unpacked_size(size)
