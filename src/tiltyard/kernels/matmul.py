"""The three matrix products of a linear layer. BLAS would spend much of a small one repacking.

Only the right factor is repacked here, into a panel of 16 columns that stays in the first cache.
The left one is read where it lies, and each tile of the result is summed in registers.
"""

# mypy: disable-error-code="import-untyped, misc, untyped-decorator"
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from tiltyard.kernels.jit import kernel, large_kernel, part_of_kernel
from tiltyard.kernels.vectors import (
    FLOATS,
    WIDTH,
    emit_multiply_add,
    load,
    store,
    transpose_block,
    vector_pointer,
    zeros,
)
from tiltyard.specs import Array

_PANEL_TERMS = 256
_TALL, _SHORT = 6, 4  # rows of a tile. With AVX2, six take 12 of the 16 registers
_WORK_FOR_BLAS = 2**26  # multiply-adds, from which its blocking and its wider tiles pay
f32 = np.float32


@kernel
def linear(inputs: Array, weight: Array, bias: Array, outputs: Array) -> None:
    """outputs = inputs @ weight.T + bias"""
    if outputs.size * weight.shape[1] < _WORK_FOR_BLAS:
        _product(inputs, False, weight, True, bias, outputs)
        return
    np.dot(inputs, weight.T, outputs)
    for row in range(len(outputs)):
        line = outputs[row]
        for column in range(len(line)):
            line[column] += bias[column]


@kernel
def linear_input_gradient(delta: Array, weight: Array, gradient: Array) -> None:
    """gradient = delta @ weight"""
    if gradient.size * len(weight) < _WORK_FOR_BLAS:
        _product(delta, False, weight, False, delta.ravel()[:0], gradient)
    else:
        np.dot(delta, weight, gradient)


@kernel
def linear_gradients(delta: Array, inputs: Array, of_weight: Array, of_bias: Array) -> None:
    """of_weight = delta.T @ inputs, and of_bias is the sum of delta's rows."""
    if of_weight.size * len(inputs) < _WORK_FOR_BLAS:
        _product(delta, True, inputs, False, of_bias[:0], of_weight)
    else:
        np.dot(delta.T, inputs, of_weight)
    for column in range(len(of_bias)):
        of_bias[column] = 0
    for row in range(len(delta)):
        line = delta[row]
        for column in range(len(line)):
            of_bias[column] += line[column]


@large_kernel
def _product(
    left: Array,
    is_left_transposed: bool,
    right: Array,
    is_right_transposed: bool,
    bias: Array,  # or empty
    result: Array,
) -> None:
    rows, columns = result.shape
    terms = len(left) if is_left_transposed else left.shape[1]
    row_step, term_step = (1, rows) if is_left_transposed else (terms, 1)
    # After its terms, the panel holds what the sums start from, and a tile that is too narrow.
    start, narrow = _PANEL_TERMS * WIDTH, (_PANEL_TERMS + 1) * WIDTH
    panel, total = np.empty(narrow + _TALL * WIDTH, f32), result.ravel()
    for column in range(0, columns, WIDTH):
        width = min(columns - column, WIDTH)
        for low in range(0, max(terms, 1), _PANEL_TERMS):
            count = min(terms - low, _PANEL_TERMS)
            _pack(right, is_right_transposed, low, count, column, width, panel)
            store(panel, start, zeros())
            for i in range(width if len(bias) and not low else 0):
                panel[start + i] = bias[column + i]
            # An actor's weights have left the cache since it last acted, so the next are fetched.
            ahead = (
                ((column + WIDTH) * terms + low * WIDTH, WIDTH) if is_right_transposed else (0, 0)
            )
            row = 0
            while row < rows:
                rest, place = rows - row, row * columns + column
                height = _SHORT if _TALL < rest <= 2 * _SHORT else min(rest, _TALL)
                factor = row * row_step + low * term_step, row_step, term_step
                if width == WIDTH:
                    target = place, columns
                    _tile(left, factor, height, panel, count, result, target, low > 0, right, ahead)
                else:
                    target = narrow, WIDTH
                    _tile(left, factor, height, panel, count, panel, target, False, right, ahead)
                    for line in range(height):
                        for i in range(width):
                            at = np.uint64(place + line * columns + i)
                            part = panel[np.uint64(narrow + line * WIDTH + i)]
                            total[at] = total[at] + part if low else part
                row += height


@part_of_kernel
def _pack(
    right: Array,
    is_transposed: bool,
    low: int,
    count: int,
    column: int,
    width: int,
    panel: Array,
) -> None:
    """`count` terms from `low` on, of `width` columns from `column` on, filled up with zeros."""
    values, step = right.ravel(), right.shape[1]
    for term in range(count if width < WIDTH else 0):
        store(panel, term * WIDTH, zeros())
    if is_transposed:
        source = values[column * step + low :]
        transpose_block(source, step, width, count, panel, int(np.int64(WIDTH)))
    elif width == WIDTH:
        for term in range(count):
            store(panel, term * WIDTH, load(values, (low + term) * step + column))
    else:
        for i in range(width):
            for term in range(count):
                at = np.uint64((low + term) * step + column + i)
                panel[np.uint64(term * WIDTH + i)] = values[at]


@intrinsic
def _tile(
    typing: Any,
    left: Any,
    factor: Any,  # the index of its first number in `left`, and the steps by row and by term
    height: Any,
    panel: Any,
    terms: Any,
    result: Any,
    place: Any,  # the index of its first vector in `result`, and the step by row
    is_added: Any,  # to what `result` holds
    right: Any,
    ahead: Any,  # the index in `right` from which to prefetch, and the step by term
) -> Any:
    if {left.layout, right.layout, result.layout} != {"C"}:
        raise TypingError("a matrix product takes only C-contiguous arrays")

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        left, panel, result, right = (
            context.make_array(signature.args[i])(context, builder, given[i]).data
            for i in (0, 3, 5, 8)
        )
        first, row_step, term_step = cgutils.unpack_tuple(builder, given[1])
        target, target_step = cgutils.unpack_tuple(builder, given[6])
        ahead, ahead_step = cgutils.unpack_tuple(builder, given[9])
        height, terms, is_added, number = given[2], given[4], given[7], first.type
        start = vector_pointer(builder, panel, number(_PANEL_TERMS * WIDTH))

        def emit_rows(count: int) -> None:
            lines, sums, targets = [], [], []
            for index in map(number, range(count)):  # at the edge, the first row is repeated
                row = builder.select(builder.icmp_signed("<", index, height), index, number(0))
                lines.append(builder.gep(left, [builder.add(first, builder.mul(row, row_step))]))
                at = builder.add(target, builder.mul(row, target_step))
                targets.append(vector_pointer(builder, result, at))
                before = builder.load(builder.select(is_added, targets[-1], start), align=4)
                sums.append(cgutils.alloca_once(builder, FLOATS))
                builder.store(before, sums[-1])
            with cgutils.for_range(builder, terms) as term:
                at = builder.mul(term.index, number(WIDTH))
                vector = builder.load(vector_pointer(builder, panel, at), align=4)
                _prefetch(builder, right, builder.add(ahead, builder.mul(term.index, ahead_step)))
                for line, total in zip(lines, sums, strict=True):
                    scale = builder.load(builder.gep(line, [builder.mul(term.index, term_step)]))
                    added = emit_multiply_add(builder, scale, vector, builder.load(total))
                    builder.store(added, total)
            for total, pointer in zip(sums, targets, strict=True):
                builder.store(builder.load(total), pointer, align=4)

        with builder.if_else(builder.icmp_signed(">", height, number(_SHORT))) as (tall, short):
            with tall:
                emit_rows(_TALL)
            with short:
                emit_rows(_SHORT)

    index = types.intp
    factor, place = types.UniTuple(index, 3), types.UniTuple(index, 2)
    kinds = left, factor, index, panel, index, result, place, types.boolean, right, place
    return types.void(*kinds), emit


def _prefetch(builder: Any, floats: Any, index: Any) -> None:
    """For reading. An address beyond the array is harmless."""
    kind = ir.FunctionType(ir.VoidType(), [floats.type, *[cgutils.int32_t] * 3])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.gep(floats, [index]), *map(cgutils.int32_t, (0, 2, 1))])
