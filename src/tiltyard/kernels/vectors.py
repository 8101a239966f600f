"""Vectors of 16 floats for kernels, and a matrix product that keeps a tile of them in registers.

Numba vectorises only innermost loops, and so cannot do that by itself. LLVM splits a vector into
whatever registers the processor has. Indices count through contiguous float32 arrays unchecked.
"""

# mypy: disable-error-code="import-untyped, misc, untyped-decorator"
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from tiltyard.kernels.jit import kernel
from tiltyard.specs import Array

WIDTH = 16
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_TILE_ROWS = 6  # with AVX2, the sums then take 12 of the 16 registers


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("tiltyard.vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the vector that the first two arguments, an array and an index, point to."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return vector_pointer(builder, array.data, arguments[1])


def vector_pointer(builder: Any, floats: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(floats, [index]), FLOATS.as_pointer())


def emit_multiply_add(builder: Any, number: Any, vector: Any, total: Any) -> Any:
    product = builder.fmul(_spread(builder, number), vector, flags=["contract"])
    return builder.fadd(product, total, flags=["contract"])


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(FLOATS, None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(
        first, first, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None)
    )


@intrinsic
def full(typing: Any, number: Any) -> Any:
    return _Vector()(types.float32), lambda _, builder, __, given: _spread(builder, given[0])


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, vector), emit


def _elementwise(instruction: str) -> Any:
    @intrinsic
    def operation(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _Vector()(left, right), emit

    return operation


add, subtract, multiply = map(_elementwise, ("fadd", "fsub", "fmul"))


@intrinsic
def zeros(typing: Any) -> Any:
    return _Vector()(), lambda *_: ir.Constant(FLOATS, None)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _Vector()(array, types.intp), emit


@intrinsic
def add_to(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(builder.fadd(builder.load(address, align=4), arguments[2]), address, align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def multiply_add(typing: Any, number: Any, vector: Any, total: Any) -> Any:
    """number * vector + total"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_multiply_add(builder, *arguments)

    return _Vector()(types.float32, vector, total), emit


@kernel
def multiples(count: int, step: int) -> Array:
    offsets = np.empty(count, np.uint64)  # unsigned, or numba would check each for wrapping
    for i in range(count):
        offsets[i] = i * step
    return offsets


@kernel
def add_product(
    left: Array,
    rows: Array,
    terms: Array,
    right: Array,  # a line for each term, of one vector for each column
    total: Array,
    total_rows: Array,
    total_columns: Array,
) -> None:
    """total[total_rows[i] + total_columns[j]] += left[rows[i] + terms[k]] * right[k, j], over k."""
    last, width = len(rows) - 1, len(total_columns) * WIDTH
    for i in range(0, len(rows), _TILE_ROWS):
        # At the edge, the last row is repeated and its copies are dropped.
        r0, r1, r2 = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)]
        r3, r4, r5 = rows[min(i + 3, last)], rows[min(i + 4, last)], rows[min(i + 5, last)]
        for j in range(len(total_columns)):
            s0 = s1 = s2 = s3 = s4 = s5 = zeros()
            for k in range(len(terms)):
                term, vector = terms[k], load(right, k * width + j * WIDTH)
                s0 = multiply_add(left[r0 + term], vector, s0)
                s1 = multiply_add(left[r1 + term], vector, s1)
                s2 = multiply_add(left[r2 + term], vector, s2)
                s3 = multiply_add(left[r3 + term], vector, s3)
                s4 = multiply_add(left[r4 + term], vector, s4)
                s5 = multiply_add(left[r5 + term], vector, s5)
            sums = (s0, s1, s2, s3, s4, s5)
            for row in range(_TILE_ROWS):
                if i + row <= last:
                    add_to(total, total_rows[i + row] + total_columns[j], sums[row])


@intrinsic
def _transpose(
    typing: Any, source: Any, start: Any, step: Any, target: Any, first: Any, stride: Any
) -> Any:
    """An 8 x 8 block, whose lines lie `step` apart in `source` and `stride` apart in `target`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def addresses(place: int) -> list[Any]:
            array, index, apart = arguments[place : place + 3]
            data = context.make_array(signature.args[place])(context, builder, array).data
            offsets = (builder.add(index, builder.mul(apart, apart.type(i))) for i in range(8))
            kind = ir.VectorType(ir.FloatType(), 8).as_pointer()
            return [builder.bitcast(builder.gep(data, [offset]), kind) for offset in offsets]

        lines = [builder.load(address, align=4) for address in addresses(0)]
        for half in (1, 2, 4):  # swap the corners of every 2 x 2, 4 x 4 and then 8 x 8 block
            upper = [8 + i - half if i & half else i for i in range(8)]
            masks = upper, [i + half for i in upper]
            for i in (i for i in range(8) if not i & half):
                lines[i], lines[i + half] = [
                    builder.shuffle_vector(
                        lines[i], lines[i + half], ir.VectorType(ir.IntType(32), 8)(mask)
                    )
                    for mask in masks
                ]
        for line, address in zip(lines, addresses(3), strict=True):
            builder.store(line, address, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@kernel
def transpose_block(
    source: Array, step: int, lines: int, columns: int, target: Array, stride: int
) -> None:
    """target[column * stride + line] = source[line * step + column]"""
    whole_lines, whole_columns = lines // 8 * 8, columns // 8 * 8
    for line in range(0, whole_lines, 8):
        for column in range(0, whole_columns, 8):
            _transpose(source, line * step + column, step, target, column * stride + line, stride)
    for line in range(lines):
        for column in range(whole_columns if line < whole_lines else 0, columns):
            target[np.uint64(column * stride + line)] = source[np.uint64(line * step + column)]
