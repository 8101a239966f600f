"""POCA's critic over flat parameter memory, with its gradient written out.

Each row has two sets, for its value and for its baseline. Their members stand for entities: the
row's own state, which both sets share, and each mate's state, or its state and action. Nothing is
padded, so the work follows the real sizes of the groups.
"""

from typing import NamedTuple

import numpy as np

from tiltyard.fused.dense import backward_pass, forward_pass
from tiltyard.kernels.activations import LAYER_NORM_EPSILON, SWISH, activate, exp
from tiltyard.kernels.jit import kernel, large_kernel, part_of_kernel
from tiltyard.networks.attention import HEADS
from tiltyard.specs import Array

f32 = np.float32
_STATE, _ACTION, _QUERY, _KEY, _VALUE, _OUTPUT, _LAYERS = range(7)  # the linear maps, in order


class Groups(NamedTuple):
    own: Array  # [N, features]
    theirs: Array  # [K, features + actions]
    mates: Array  # [N, most mates] among the K, then negative
    largest: float  # the size of the largest group ever


class Trace(NamedTuple):
    """What `backward` needs of `forward`, with room for S sets, M members and E entities."""

    edges: Array  # [1 + S] among the members. The values' sets come first
    members: Array  # [M] their entities
    states: Array  # [M / 2, features]
    with_actions: Array  # [M / 2, features + actions]
    entities: Array  # [3, E, width] normalised, then their activation's slopes, and their gradient
    projected: Array  # [6, E, width] queries, keys and values, then their gradients
    attention: Array  # [M, HEADS, largest set]
    attended: Array  # [M, width]
    mixed: Array  # [M, width] normalised
    scales: Array  # [2, M] of the entities' norm, and of the members'
    scratch: Array  # [M, width]
    pooled: Array  # [S, width]
    work: Array  # the layers', as in `Dense`
    hidden: Array  # [2, S, last width] and its slopes
    head_inputs: Array  # [S, last width + 1]


def make_trace(maps: Array, rows: int, largest_set: int) -> Trace:
    sets, members = 2 * rows, 2 * rows * largest_set
    width, last = maps[_STATE, 3], maps[-2, 3]
    shapes = [
        (members // 2, maps[_STATE, 2]),
        (members // 2, maps[_ACTION, 2]),
        (3, members - rows, width),
        (6, members - rows, width),
        (members, HEADS, largest_set),
        (members, width),
        (members, width),
        (2, members),
        (members, width),
        (sets, width),
        (3, sets * maps[_LAYERS:-2, 3].sum()),
        (2, sets, last),
        (sets, last + 1),
    ]
    indices = np.empty(1 + sets, np.int64), np.empty(members, np.int64)
    return Trace(*indices, *(np.empty(shape, f32) for shape in shapes))


@large_kernel
def forward(parameters: Array, maps: Array, activation: int, groups: Groups, trace: Trace) -> Array:
    """[2 N, signals]: the values, then the baselines."""
    rows, edges, work = len(groups.own), trace.edges, trace.work
    sets, states = 2 * rows, _gather(groups, trace)
    members, count = 2 * states, 2 * states - rows
    entities, slopes = trace.entities[0][:count], trace.entities[1][:count]
    for index, inputs, outputs in (
        (_STATE, trace.states[:states], entities[:states]),
        (_ACTION, trace.with_actions[: states - rows], entities[states:]),
    ):
        forward_pass(parameters, maps[index : index + 1], activation, work, inputs, outputs)
    activate(int(np.int64(SWISH)), entities.reshape(-1), slopes.reshape(-1))
    _normalize(entities, trace.scales[0])

    for index in range(_QUERY, _OUTPUT):
        outputs = trace.projected[index - _QUERY][:count]
        forward_pass(parameters, maps[index : index + 1], activation, work, entities, outputs)
    _attend(edges[: 1 + sets], trace.members, trace.projected, trace.attention, trace.attended)
    attended, mixed, pooled = trace.attended[:members], trace.mixed[:members], trace.pooled[:sets]
    forward_pass(parameters, maps[_OUTPUT:_LAYERS], activation, work, attended, mixed)
    for member in range(members):
        _add(mixed[member], f32(1), entities[trace.members[member]])
    _normalize(mixed, trace.scales[1])
    _clear(pooled)
    for each in range(sets):
        for member in range(edges[each], edges[each + 1]):
            _add(pooled[each], f32(1 / (edges[each + 1] - edges[each])), mixed[member])

    hidden, head_inputs = trace.hidden[0][:sets], trace.head_inputs[:sets]
    forward_pass(parameters, maps[_LAYERS:-1], activation, work, pooled, hidden)
    activate(activation, hidden.reshape(-1), trace.hidden[1].reshape(-1))
    for each in range(sets):
        _copy(head_inputs[each], hidden[each])
        head_inputs[each, -1] = 2 * (edges[each + 1] - edges[each]) / groups.largest - 1
    estimates = np.empty((sets, maps[-1, 3]), f32)
    forward_pass(parameters, maps[-1:], activation, work, head_inputs, estimates)
    return estimates


@large_kernel
def backward(parameters: Array, maps: Array, trace: Trace, delta: Array, gradient: Array) -> None:
    """Write the critic's part of `gradient`, which is laid out as the parameters are."""
    sets, edges, work = len(delta), trace.edges, trace.work
    rows, states, members = sets // 2, edges[sets // 2], edges[sets]
    count = members - rows
    hidden_delta = trace.hidden[1][:sets]
    above = np.empty_like(trace.head_inputs[:sets])
    backward_pass(parameters, maps[-1:], work, trace.head_inputs[:sets], delta, gradient, above)
    for each in range(sets):
        _multiply(hidden_delta[each], above[each])
    pooled, below = trace.pooled[:sets], trace.scratch[:sets]
    backward_pass(parameters, maps[_LAYERS:-1], work, pooled, hidden_delta, gradient, below)

    entities, entity_delta = trace.entities[0][:count], trace.entities[2][:count]
    mixed = trace.mixed[:members]  # replaced by their gradient
    _clear(entity_delta)
    for each in range(sets):
        for member in range(edges[each], edges[each + 1]):
            scale = f32(trace.scales[1, member] / (edges[each + 1] - edges[each]))
            _through_norm(mixed[member], scale, below[each])
            _add(entity_delta[trace.members[member]], f32(1), mixed[member])
    attended, below = trace.attended[:members], trace.scratch[:members]
    backward_pass(parameters, maps[_OUTPUT:_LAYERS], work, attended, mixed, gradient, below)
    for index in range(3, 6):
        _clear(trace.projected[index][:count])
    _attend_back(edges[: 1 + sets], trace.members, trace.projected, trace.attention, below)
    below = trace.scratch[:count]
    for index in range(_QUERY, _OUTPUT):
        above = trace.projected[3 + index - _QUERY][:count]
        backward_pass(parameters, maps[index : index + 1], work, entities, above, gradient, below)
        _add(entity_delta.reshape(-1), f32(1), below.reshape(-1))
    # A softmax ignores the keys' bias. Adam would make steps out of what rounding left there.
    for i in range(maps[_KEY, 3]):
        gradient[maps[_KEY, 1] + i] = 0

    for entity in range(count):  # each is replaced by its embedding's gradient
        _through_norm(entities[entity], trace.scales[0, entity], entity_delta[entity])
        _multiply(entities[entity], trace.entities[1][entity])
    for index, inputs, above in (
        (_STATE, trace.states[:states], entities[:states]),
        (_ACTION, trace.with_actions[: states - rows], entities[states:]),
    ):
        backward_pass(parameters, maps[index : index + 1], work, inputs, above, gradient, below[:0])


@part_of_kernel
def _gather(groups: Groups, trace: Trace) -> int:
    """Lay out the sets and the embeddings' inputs. Return the number of states."""
    rows, features = groups.own.shape
    edges, members, states = trace.edges, trace.members, 0
    for row in range(rows):
        edges[row] = states
        _copy(trace.states[states], groups.own[row])
        states += 1
        for mate in groups.mates[row]:
            if mate >= 0:
                _copy(trace.states[states], groups.theirs[mate][:features])
                _copy(trace.with_actions[states - row - 1], groups.theirs[mate])
                states += 1
    edges[rows] = states
    for row in range(rows):
        edges[rows + row + 1] = states + edges[row + 1]
        for member in range(edges[row], edges[row + 1]):
            members[member] = member
            members[states + member] = states + member - row - 1 if member > edges[row] else member
    return states


@kernel
def _attend(
    edges: Array, members: Array, projected: Array, attention: Array, attended: Array
) -> None:
    width = projected.shape[2]
    heads = projected.reshape((len(projected), -1, HEADS, width // HEADS))
    outputs = attended.reshape((-1, HEADS, width // HEADS))
    scale = f32(width**-0.5)
    for each in range(len(edges) - 1):
        first, size = edges[each], edges[each + 1] - edges[each]
        for member in range(first, first + size):
            for head in range(HEADS):
                peak, total = f32(-np.inf), f32(0)
                for slot in range(size):
                    own, other, score = members[member], members[first + slot], f32(0)
                    for i in range(heads.shape[3]):
                        score += heads[0, own, head, i] * heads[1, other, head, i]
                    attention[member, head, slot] = score
                    peak = max(peak, score)
                for slot in range(size):
                    share = exp(scale * (attention[member, head, slot] - peak))
                    attention[member, head, slot] = share
                    total += share
                for i in range(heads.shape[3]):
                    outputs[member, head, i] = 0
                for slot in range(size):
                    other, share = members[first + slot], attention[member, head, slot] / total
                    attention[member, head, slot] = share
                    for i in range(heads.shape[3]):
                        outputs[member, head, i] += share * heads[2, other, head, i]


@kernel
def _attend_back(
    edges: Array, members: Array, projected: Array, attention: Array, delta: Array
) -> None:
    """Add to the gradients of the queries, keys and values."""
    width = projected.shape[2]
    heads = projected.reshape((len(projected), -1, HEADS, width // HEADS))
    above = delta.reshape((-1, HEADS, width // HEADS))
    scale, by_share = f32(width**-0.5), np.empty(attention.shape[2], f32)
    for each in range(len(edges) - 1):
        first, size = edges[each], edges[each + 1] - edges[each]
        for member in range(first, first + size):
            for head in range(HEADS):
                own, mean = members[member], f32(0)
                for slot in range(size):
                    other, share = members[first + slot], attention[member, head, slot]
                    total = f32(0)
                    for i in range(heads.shape[3]):
                        total += above[member, head, i] * heads[2, other, head, i]
                    for i in range(heads.shape[3]):
                        heads[5, other, head, i] += share * above[member, head, i]
                    by_share[slot] = total
                    mean += share * total
                for slot in range(size):
                    other = members[first + slot]
                    by_score = scale * attention[member, head, slot] * (by_share[slot] - mean)
                    for i in range(heads.shape[3]):
                        heads[3, own, head, i] += by_score * heads[1, other, head, i]
                    for i in range(heads.shape[3]):
                        heads[4, other, head, i] += by_score * heads[0, own, head, i]


@kernel
def _normalize(values: Array, scales: Array) -> None:
    """A layer norm, in place."""
    width = f32(values.shape[1])
    for row in range(len(values)):
        line, total, squares = values[row], f32(0), f32(0)
        for i in range(len(line)):
            total += line[i]
        for i in range(len(line)):
            line[i] -= total / width
            squares += line[i] * line[i]
        scales[row] = scale = f32(1) / np.sqrt(squares / width + f32(LAYER_NORM_EPSILON))
        for i in range(len(line)):
            line[i] *= scale


@kernel
def _through_norm(normalized: Array, scale: np.float32, delta: Array) -> None:
    """Replace a norm's output, whose gradient is `delta`, by the gradient of its input."""
    total = along = f32(0)
    for i in range(len(normalized)):
        total += delta[i]
        along += delta[i] * normalized[i]
    total, along = total / f32(len(normalized)), along / f32(len(normalized))
    for i in range(len(normalized)):
        normalized[i] = scale * (delta[i] - total - along * normalized[i])


# numba's own array expressions take longer to compile and to run than these loops.
@kernel
def _add(values: Array, factor: np.float32, added: Array) -> None:
    for i in range(len(values)):
        values[i] += factor * added[i]


@kernel
def _multiply(values: Array, factors: Array) -> None:
    for i in range(len(values)):
        values[i] *= factors[i]


@kernel
def _copy(place: Array, values: Array) -> None:
    for i in range(len(values)):
        place[i] = values[i]


@kernel
def _clear(values: Array) -> None:
    for row in range(len(values)):
        for i in range(values.shape[1]):
            values[row, i] = 0
