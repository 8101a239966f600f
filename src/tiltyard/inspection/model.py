"""The figures of an ONNX model, read from its graph without running it."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tiltyard.checkpoints.disk import explaining
from tiltyard.errors import CheckpointError
from tiltyard.inspection.figures import Figures

_OBSERVATION = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")
_FIRST_VERSION_WITH_BRANCHES = 3  # earlier models give only the sum of their sizes


def describe(path: Path) -> Figures:
    model = _read(path)
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs = _shapes(value for value in graph.input if value.name not in stored)
    constants = _constants(graph)

    def numbers(output: str) -> list[int]:
        return _whole_numbers(constants[output]) if output in constants else []

    version = next(iter(numbers("version_number")), None)
    continuous = numbers("continuous_action_output_shape")
    branches = numbers("discrete_action_output_shape")
    if not continuous and not branches:  # from before mixed actions
        sizes = numbers("action_output_shape")
        continuous, branches = (sizes, []) if any(numbers("is_continuous_control")) else ([], sizes)
    knows_branches = not branches or (version or 0) >= _FIRST_VERSION_WITH_BRANCHES
    actions = {
        "continuous_size": sum(continuous),
        "discrete_branches": branches if knows_branches else None,
    }
    return {
        "kind": "model",
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opset": next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None),
        "version_number": version,
        "observation_shapes": [s[1:] for name, s in inputs.items() if _OBSERVATION.fullmatch(name)],
        "action_spec": None if version is None else actions,
        "memory_size": next(iter(numbers("memory_size")), None),
        "parameters": sum(math.prod(tensor.dims) for tensor in graph.initializer),
        "inputs": inputs,
        "outputs": _shapes(graph.output),
    }


def _read(path: Path) -> onnx.ModelProto:
    with explaining("read", path):
        data = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(data)  # onnx.load would open the files that it names
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise CheckpointError(
            f"{path} ({len(data):,} bytes) is damaged, or is not an ONNX model. Restore it from a "
            "copy, or make it again with `tiltyard export`."
        )
    return model


def _shapes(values: Iterable[onnx.ValueInfoProto]) -> dict[str, list[int | str]]:
    return {
        _text(value.name): [
            _text(size.dim_param) or size.dim_value for size in value.type.tensor_type.shape.dim
        ]
        for value in values
    }


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:  # ONNX lists a node after those that it reads
        if node.op_type == "Constant" and node.attribute:
            constants |= dict.fromkeys(node.output, node.attribute[0].t)
        elif node.op_type == "Identity" and node.input and node.input[0] in constants:
            constants |= dict.fromkeys(node.output, constants[node.input[0]])
    return constants


def _whole_numbers(tensor: onnx.TensorProto) -> list[int]:
    """Empty if the tensor is damaged, or lies in another file."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return []
    try:
        return [int(value) for value in numpy_helper.to_array(tensor).flat]
    except (KeyError, OverflowError, TypeError, ValueError):
        return []
