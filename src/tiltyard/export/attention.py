"""The ONNX form of the attention block, with a fixed number of entities and a padding mask."""

import math
from collections.abc import Sequence

from onnx import TensorProto
from torch import nn

from tiltyard.export.graph import Graph
from tiltyard.networks.attention import (
    COUNT_EPSILON,
    HEADS,
    PADDING_BELOW,
    PADDING_SCORE,
    WIDTH,
    EntityAttention,
)


def pool_entities(
    graph: Graph,
    block: EntityAttention,
    buffers: Sequence[tuple[str, int]],  # each buffer sensor's input, and its number of entities
    own: str | None = None,
) -> str:
    slots = sum(size for _, size in buffers)
    context = None
    if block.own is not None and own is not None:
        context = graph.reshape(graph.swish(graph.linear(own, block.own)), -1, 1, WIDTH)
    embedded = []
    for embedding, (buffer, size) in zip(block.embeddings, buffers, strict=True):
        assert isinstance(embedding, nn.Linear)
        if context is not None:
            # Concat repeats the context, since Barracuda's Expand and Tile are not reliable.
            buffer = graph.concat([graph.concat([context] * size, axis=1), buffer], axis=2)
        embedded.append(graph.swish(_linear(graph, buffer, embedding)))
    entities = graph.layer_norm(graph.concat(embedded, axis=1), axis=2)
    padding = graph.concat([_padding(graph, buffer) for buffer, _ in buffers], axis=1)

    attended = _linear(graph, _attend(graph, block, entities, padding, slots), block.output)
    mixed = graph.layer_norm(graph.apply("Add", attended, entities), axis=2)
    real = graph.complement(padding)
    kept = graph.apply("Mul", mixed, graph.reshape(real, -1, slots, 1))
    count = graph.apply("Add", graph.apply("ReduceSum", real, axes=[1]), COUNT_EPSILON)
    return graph.apply("Div", graph.apply("ReduceSum", kept, axes=[1], keepdims=0), count)


def _attend(graph: Graph, block: EntityAttention, entities: str, padding: str, slots: int) -> str:
    def by_head(layer: nn.Linear) -> str:
        split = graph.reshape(_linear(graph, entities, layer), -1, slots, HEADS, WIDTH // HEADS)
        return graph.transpose(split, 0, 2, 1, 3)

    # Unity's importers would fuse two transposes in a row into one that Barracuda lacks.
    keys = graph.apply("Add", graph.apply("Sub", by_head(block.key), 1.0), 1.0)
    scores = graph.apply("MatMul", by_head(block.query), graph.transpose(keys, 0, 1, 3, 2))
    scores = graph.apply("Div", scores, math.sqrt(WIDTH))
    penalty = graph.apply("Mul", graph.reshape(padding, -1, 1, 1, slots), PADDING_SCORE)
    weights = graph.apply("Softmax", graph.apply("Add", scores, penalty), axis=3)
    attended = graph.apply("MatMul", weights, by_head(block.value))
    return graph.reshape(graph.transpose(attended, 0, 2, 1, 3), -1, slots, WIDTH)


def _padding(graph: Graph, buffer: str) -> str:
    """[batch, entities], 1 for padding and 0 for a real entity."""
    squares = graph.apply("ReduceSum", graph.apply("Mul", buffer, buffer), axes=[2], keepdims=0)
    return graph.apply("Cast", graph.apply("Less", squares, PADDING_BELOW), to=TensorProto.FLOAT)


def _linear(graph: Graph, values: str, layer: nn.Linear) -> str:
    """For [batch, entities, features], which Gemm does not take."""
    return graph.apply("Add", graph.apply("MatMul", values, layer.weight.T), layer.bias)
