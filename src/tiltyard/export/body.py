"""The ONNX form of a body. It keeps to the operators that ML-Agents' own models use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiltyard.export.attention import pool_entities
from tiltyard.export.graph import Graph
from tiltyard.export.layers import layer_form, own_layers
from tiltyard.networks.body import Body
from tiltyard.networks.hypernetwork import HyperLayer
from tiltyard.networks.memory import LSTM
from tiltyard.networks.own_encoder import OwnEncoder
from tiltyard.settings.network import Activation
from tiltyard.specs import ObservationSpec


def feed_forward(
    graph: Graph,
    body: Body,
    sensors: Sequence[ObservationSpec],
    observations: Sequence[str],
    activation: Activation,
) -> str:
    """All of a body before its LSTM."""
    parts = {
        index: values
        for index, values in enumerate(observations)
        if index not in body.buffer_sensors
    }
    for key, encoder in body.images.items():
        parts[int(key)] = layer_form(graph, encoder, parts[int(key)])
    for key, own in body.own.items():
        assert isinstance(own, OwnEncoder)
        parts[int(key)] = own_layers(graph, own, parts[int(key)])
    features = [graph.concat(list(parts.values()), axis=1)] if parts else []
    if body.attention is not None:
        buffers = [(observations[index], sensors[index].shape[0]) for index in body.buffer_sensors]
        features.append(pool_entities(graph, body.attention, buffers, *features))

    hidden = graph.concat(features, axis=1)
    for layer in body.layers:
        assert isinstance(layer, nn.Linear)
        hidden = _activate(graph, activation, graph.linear(hidden, layer))
    if body.hyper is not None:
        goals = graph.concat([parts[index] for index in body.goal_sensors], axis=1)
        hidden = _activate(graph, activation, _hyper_layer(graph, body.hyper, hidden, goals))
    return hidden


def lstm_step(graph: Graph, lstm: LSTM, values: str, memory: str) -> tuple[str, str]:
    """The output [batch, units], and the next memory. Memories are [batch, 1, 2 * units]."""
    units = lstm.units

    def reorder(gates: Tensor) -> Tensor:
        """ONNX wants the input, output, forget and cell gates, in that order."""
        inward, forget, cell, outward = gates.chunk(4)
        return torch.cat([inward, outward, forget, cell])

    state = graph.transpose(memory, 1, 0, 2)
    outputs, hidden, cell = graph.apply_many(
        "LSTM",
        3,
        graph.transpose(graph.reshape(values, -1, 1, lstm.weight_ih.shape[1]), 1, 0, 2),
        reorder(lstm.weight_ih)[None],
        reorder(lstm.weight_hh)[None],
        torch.cat([reorder(lstm.bias_ih), reorder(lstm.bias_hh)])[None],
        "",  # no sequence lengths
        graph.slice(state, 0, units, axis=2),
        graph.slice(state, units, 2 * units, axis=2),
        hidden_size=units,
    )
    outputs = graph.transpose(graph.apply("Squeeze", outputs, axes=[1]), 1, 0, 2)
    memory = graph.transpose(graph.concat([hidden, cell], axis=2), 1, 0, 2)
    return graph.reshape(outputs, -1, units), memory


def _activate(graph: Graph, activation: Activation, values: str) -> str:
    match activation:
        case Activation.SWISH:
            return graph.swish(values)
        case Activation.RELU:
            return graph.apply("Relu", values)
        case Activation.TANH:
            return graph.apply("Tanh", values)


def _hyper_layer(graph: Graph, layer: HyperLayer, values: str, goals: str) -> str:
    code = graph.swish(graph.linear(graph.swish(graph.linear(goals, layer.first)), layer.second))
    flat = graph.linear(graph.layer_norm(code, axis=1), layer.last)
    matrices = graph.reshape(flat, -1, layer.inputs, layer.outputs)
    product = graph.apply("MatMul", graph.apply("Unsqueeze", values, axes=[1]), matrices)
    return graph.apply("Add", graph.apply("Squeeze", product, axes=[1]), layer.bias)
