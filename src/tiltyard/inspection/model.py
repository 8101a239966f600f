"""The figures of an ONNX model in the form that Unity loads."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from tiltyard.inspection.figures import Figures, action_figures
from tiltyard.judging.onnx_network import OnnxNetwork


def describe(path: Path) -> Figures:
    network = OnnxNetwork(path, deterministic=True, random=np.random.default_rng(0))
    model = onnx.load(path, format="protobuf", load_external_data=False)
    stored = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    return {
        "kind": "model",
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opset": next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None),
        "version_number": network.version,
        "observation_shapes": [list(shape) for shape in network.shapes],
        "action_spec": action_figures(network.actions),
        "memory_size": network.memory_size,
        "parameters": sum(stored.values()),
        "inputs": _shapes(value for value in model.graph.input if value.name not in stored),
        "outputs": _shapes(model.graph.output),
    }


def _shapes(values: Iterable[onnx.ValueInfoProto]) -> Figures:
    """Exporters give the one axis that varies all sorts of names."""
    return {
        value.name: [size.dim_value or "batch" for size in value.type.tensor_type.shape.dim]
        for value in values
    }
