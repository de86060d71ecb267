"""What numba compiles in place of the functions of `products.py`: the same sums, for several entries at once.

A *tile* is a few rows by a few columns of the result, which are summed in vector registers. No sum is reordered, and no
multiplication is fused with an addition. The vectors are LLVM's own, which it splits to fit any processor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from bndsl_compiler.exact.kernels import products

_WIDTHS = 8, 4, 2, 1  # the columns of a tile
_HEIGHT = 4  # the rows of a tile

Value = Any  # of LLVM
_integer = cgutils.intp_t


class _Emitter:
    """Emits the instructions of one call."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def multiply(self, left: Any, right: Any, out: Any, lower: Value) -> None:
        builder, (rows, columns) = self._builder, cgutils.unpack_tuple(self._builder, out.shape)
        (inner, left_stride), stride = cgutils.unpack_tuple(builder, left.shape), builder.extract_value(right.shape, 1)
        with cgutils.for_range_slice(builder, _integer(0), rows, _integer(_HEIGHT)) as (first, _):
            own = [self._least(builder.add(first, _integer(r)), builder.sub(rows, _integer(1))) for r in range(_HEIGHT)]
            pairs = [(builder.gep(left.data, [row]), self._entry(out.data, columns, row, _integer(0))) for row in own]
            stop = builder.select(lower, builder.add(own[-1], _integer(1)), columns)
            self._tiles(pairs, left_stride, right.data, stride, inner, columns, stop)

    def multiply_vector(self, vector: Any, matrix: Any, out: Any, rows: Value, columns: Value) -> None:
        stride = self._builder.extract_value(matrix.shape, 1)
        self._tiles([(vector.data, out.data)], _integer(1), matrix.data, stride, rows, columns, columns)

    def multiply_stored(self, vector: Any, matrices: Any, start: Value, out: Any, rows: Value, columns: Value) -> None:
        matrix = self._builder.gep(matrices.data, [start])
        self._tiles([(vector.data, out.data)], _integer(1), matrix, columns, rows, columns, columns)

    def add_outer(self, left: Any, matrices: Any, start: Value, right: Any, rows: Value, columns: Value) -> None:
        builder, matrix, done = self._builder, self._builder.gep(matrices.data, [start]), _integer(0)
        for width in _WIDTHS:
            first, done = done, builder.and_(columns, _integer(-width))
            with cgutils.for_range_slice(builder, first, done, _integer(width)) as (column, _):
                lanes = self._load(builder.gep(right.data, [column]), width)
                with cgutils.for_range(builder, rows) as row:
                    entries = self._entry(matrix, columns, row.index, column)
                    weight = builder.gep(left.data, [row.index])
                    self._store(self._plus_product(self._load(entries, width), weight, lanes), entries)

    def _tiles(
        self,
        pairs: Sequence[tuple[Value, Value]],
        left_stride: Value,
        right: Value,
        stride: Value,
        inner: Value,
        columns: Value,
        stop: Value,
        widths: Sequence[int] = _WIDTHS,
    ) -> None:
        """For each pair (left, out), emit out[j] = Σ_k left[k] · right[k, j], for at least the columns before `stop`.

        The tiles are the widest that fit, and the last overlaps the one before it.
        """
        builder, width = self._builder, _integer(widths[0])
        with builder.if_else(builder.icmp_signed(">=", columns, width)) as (fits, too_wide):
            with fits, cgutils.for_range_slice(builder, _integer(0), stop, width) as (column, _):
                column, zeros = self._least(column, builder.sub(columns, width)), _lanes(widths[0])(None)
                sums = [cgutils.alloca_once_value(builder, zeros) for _ in pairs]
                with cgutils.for_range(builder, inner) as k:
                    lanes = self._load(self._entry(right, stride, k.index, column), widths[0])
                    for (left, _), total in zip(pairs, sums, strict=True):
                        weight = self._entry(left, left_stride, k.index, _integer(0))
                        builder.store(self._plus_product(builder.load(total), weight, lanes), total)
                for (_, out), total in zip(pairs, sums, strict=True):
                    self._store(builder.load(total), builder.gep(out, [column]))
            with too_wide:
                if widths[1:]:
                    self._tiles(pairs, left_stride, right, stride, inner, columns, stop, widths[1:])

    def _plus_product(self, total: Value, weight: Value, lanes: Value) -> Value:
        """Return total + weight · lanes, where `weight` points to one number."""
        builder, everywhere = self._builder, ir.VectorType(cgutils.int32_t, lanes.type.count)(None)
        first = builder.insert_element(lanes.type(None), builder.load(weight), cgutils.int32_t(0))
        return builder.fadd(total, builder.fmul(builder.shuffle_vector(first, first, everywhere), lanes))

    def _entry(self, matrix: Value, stride: Value, row: Value, column: Value) -> Value:
        return self._builder.gep(matrix, [self._builder.add(self._builder.mul(row, stride), column)])

    def _load(self, pointer: Value, width: int) -> Value:
        return self._builder.load(self._builder.bitcast(pointer, _lanes(width).as_pointer()), align=8)

    def _store(self, lanes: Value, pointer: Value) -> None:
        self._builder.store(lanes, self._builder.bitcast(pointer, lanes.type.as_pointer()), align=8)

    def _least(self, one: Value, other: Value) -> Value:
        return self._builder.select(self._builder.icmp_signed("<", one, other), one, other)


def _lanes(width: int) -> Any:
    return ir.VectorType(ir.DoubleType(), width)


def _register(function: Callable[..., None], *kinds: Any) -> None:
    """Have numba call the method of `_Emitter` that has the function's name."""
    type_callable(function)(lambda _: wraps(function)(lambda *arguments: types.void(*kinds)))

    @lower_builtin(function, *kinds)
    def emit(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
        values = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(kinds, arguments, strict=True)
        ]
        getattr(_Emitter(builder), function.__name__)(*values)
        return context.get_dummy_value()


_VECTOR, _MATRIX, _SIZE = types.float64[::1], types.float64[:, ::1], types.intp
_register(products.multiply, _MATRIX, _MATRIX, _MATRIX, types.boolean)
_register(products.multiply_vector, _VECTOR, _MATRIX, _VECTOR, _SIZE, _SIZE)
_register(products.multiply_stored, _VECTOR, _VECTOR, _SIZE, _VECTOR, _SIZE, _SIZE)
_register(products.add_outer, _VECTOR, _VECTOR, _SIZE, _VECTOR, _SIZE, _SIZE)


type_callable(products.local_vector)(lambda _: lambda size, room: room)


@lower_builtin(products.local_vector, types.BaseTuple, _VECTOR)
def _local_vector(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
    """Point the array at the stack, from which the compiler moves it to registers once the loops are unrolled."""
    vector = context.make_array(_VECTOR)(context, builder, arguments[1])
    if size := len(signature.args[0]):
        vector.data = cgutils.alloca_once(builder, ir.DoubleType(), size)
    return vector._getvalue()
