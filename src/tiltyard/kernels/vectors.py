"""Sixteen floats as one value inside a kernel, which LLVM maps to the processor's registers.

Numba vectorises only innermost loops, and so cannot keep a tile of sums in registers by itself.
Arrays are contiguous float32, and indices count through them unchecked, whatever their shape.
"""

# mypy: disable-error-code="import-untyped, misc, untyped-decorator"
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("tiltyard.vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the vector that the first two arguments, an array and an index, point to."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _FLOATS.as_pointer())


@intrinsic
def zeros(typing: Any) -> Any:
    return _Vector()(), lambda *_: ir.Constant(_FLOATS, None)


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
        first = builder.insert_element(ir.Constant(_FLOATS, None), arguments[0], ir.IntType(32)(0))
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None)
        spread = builder.shuffle_vector(first, first, lanes)
        product = builder.fmul(spread, arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _Vector()(types.float32, vector, total), emit
