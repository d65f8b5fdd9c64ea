"""A SIMD vector type for numba, with one batch row in each lane, and the kernel decorators.

numba does not auto-vectorize a short loop over batch rows. With `Vector` and `VectorPointer`, a
kernel reads as scalar code and is compiled for each dtype and lane count that it is called with.
No operation mixes lanes, so a NaN stays in its row. Pointers are not bounds-checked and do not keep
their arrays alive.
"""

import hashlib
import inspect
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

#: A tuple with one entry for each lane. Its length, unlike an integer's value, is a compile-time
#: constant.
Lanes = tuple[int, ...]

_intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as a call's argument.
# Only fused multiply-add is allowed: the other fast-math flags do not preserve NaN.
_FAST_MATH_FLAGS = ["contract"]


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` on its first call, as an entry point that releases the GIL.

    The machine code is cached on disk. A kernel may inline subroutines and constants only from this
    module and from its own directory, since only an edit of those files invalidates the cache.
    """
    # numba checks the timestamp of the kernel's own file only, so the hash goes into the cache key.
    function.__qualname__ += f"_{_hash_sources(Path(inspect.getfile(function)).parent)}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(**options)(function)


def _hash_sources(directory: Path) -> str:
    paths = [Path(__file__), *sorted(directory.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


#: Decorates a function that kernels call.
register_subroutine = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


def create_lanes(lane_count: int) -> Lanes:
    """The `lanes` argument of a kernel that processes `lane_count` rows at once."""
    return (0,) * lane_count


class Vector(types.Type):
    """`lane_count` floats in registers.

    ``+``, ``-`` and ``*`` take a vector on the left, and a vector or a float on the right. A float
    is cast to `dtype`. A float or a one-lane vector is broadcast.
    """

    def __init__(self, dtype: types.Float, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype} x {lane_count})")


class VectorPointer(types.Type):
    """A pointer to consecutive vectors, with ``pointer[index]`` and ``pointer + offset``."""

    def __init__(self, vector_type: Vector) -> None:
        self.vector_type = vector_type
        super().__init__(f"{vector_type}*")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        element_type = manager.lookup(numba_type.dtype).get_value_type()
        super().__init__(manager, numba_type, ir.VectorType(element_type, numba_type.lane_count))


@register_model(VectorPointer)
class _VectorPointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorPointer) -> None:
        llvm_type = manager.lookup(numba_type.vector_type).get_value_type()
        super().__init__(manager, numba_type, llvm_type.as_pointer())


def _cast_to_vector(context: Any, builder: Any, value: Any, value_type: Any, target: Vector) -> Any:
    """Emit the broadcast of a number, or of a one-lane vector, to the type `target`."""
    if value_type == target:
        return value
    if not isinstance(value_type, Vector):
        scalar = context.cast(builder, value, value_type, target.dtype)
        one_lane = ir.VectorType(scalar.type, 1)(None)
        value = builder.insert_element(one_lane, scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), target.lane_count)(None)
    return builder.shuffle_vector(value, value, zero_indices)


def _load_vector(builder: Any, address: Any, vector_type: Vector) -> Any:
    # NumPy guarantees the alignment of an element, not that of a vector.
    return builder.load(address, align=vector_type.dtype.bitwidth // 8)


def _store_vector(builder: Any, address: Any, value: Any, vector_type: Vector) -> None:
    builder.store(value, address, align=vector_type.dtype.bitwidth // 8)


def _register_arithmetic(operations: list[Any], instruction: str) -> None:
    """Implement each of `operations` on vectors by the LLVM `instruction`."""

    def infer_type(left: Any, right: Any) -> Vector | None:
        if not isinstance(left, Vector):
            return None
        if isinstance(right, Vector) and right.dtype == left.dtype:
            return Vector(left.dtype, max(left.lane_count, right.lane_count))
        return left if isinstance(right, types.Float) else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            _cast_to_vector(context, builder, value, value_type, signature.return_type)
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=_FAST_MATH_FLAGS)

    for operation in operations:
        type_callable(operation)(lambda context: infer_type)
        lower_builtin(operation, Vector, Vector)(generate_code)
        lower_builtin(operation, Vector, types.Float)(generate_code)


_register_arithmetic([operator.add, operator.iadd], "fadd")
_register_arithmetic([operator.sub, operator.isub], "fsub")
_register_arithmetic([operator.mul, operator.imul], "fmul")


def _infer_offset_type(pointer: Any, index: Any) -> Any:
    return pointer if isinstance(pointer, VectorPointer) else None


def _infer_getitem_type(pointer: Any, index: Any) -> Any:
    return pointer.vector_type if isinstance(pointer, VectorPointer) else None


def _infer_setitem_type(pointer: Any, index: Any, value: Any) -> Any:
    return types.none if isinstance(pointer, VectorPointer) else None


type_callable(operator.add)(lambda context: _infer_offset_type)
type_callable(operator.getitem)(lambda context: _infer_getitem_type)
type_callable(operator.setitem)(lambda context: _infer_setitem_type)


@lower_builtin(operator.add, VectorPointer, types.Integer)
def _generate_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(arguments[0], [index], inbounds=True)


@lower_builtin(operator.getitem, VectorPointer, types.Integer)
def _generate_getitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = _generate_address(context, builder, signature, arguments)
    return _load_vector(builder, address, signature.return_type)


@lower_builtin(operator.setitem, VectorPointer, types.Integer, types.Any)
def _generate_setitem(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    vector_type = signature.args[0].vector_type
    address = _generate_address(context, builder, signature, arguments)
    value = _cast_to_vector(context, builder, arguments[2], signature.args[2], vector_type)
    _store_vector(builder, address, value, vector_type)


@_intrinsic
def as_vector_pointer(typing_context: Any, array: Any, lanes: Any) -> Any:
    """A C-contiguous float `array` as a pointer to vectors of ``len(lanes)`` lanes."""
    if not isinstance(array.dtype, types.Float) or array.layout != "C":
        return None
    pointer_type = VectorPointer(Vector(array.dtype, len(lanes)))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, context.get_value_type(pointer_type))

    return pointer_type(array, lanes), generate_code


@_intrinsic
def as_pointer(typing_context: Any, array: Any) -> Any:
    """A C-contiguous `array` as a C pointer, whose indexing omits the test for a negative index."""
    if array.layout != "C":
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate_code


@_intrinsic
def broadcast_scalar(typing_context: Any, pointer: Any, value: Any) -> Any:
    """A vector of the type that `pointer` points to, with `value` in every lane."""
    vector_type = pointer.vector_type

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _cast_to_vector(context, builder, arguments[1], vector_type.dtype, vector_type)

    return vector_type(pointer, vector_type.dtype), generate_code


@_intrinsic
def compute_inverse_sqrt(typing_context: Any, value: Any, threshold: Any) -> Any:
    """``1 / sqrt(value)`` in the lanes where ``value > threshold``, and NaN in the others."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = context.get_value_type(value)
        sqrt = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(llvm_type, [llvm_type]),
            f"llvm.sqrt.v{value.lane_count}f{value.dtype.bitwidth}",
        )
        ones = llvm_type([1.0] * value.lane_count)
        result = builder.fdiv(ones, builder.call(sqrt, arguments[:1]))
        is_valid = builder.fcmp_ordered(">", *arguments)
        return builder.select(is_valid, result, llvm_type([float("nan")] * value.lane_count))

    return value(value, threshold), generate_code


@_intrinsic
def subtract_tile_product(
    typing_context: Any,
    output: Any,
    targets: Any,
    offset: Any,
    rows: Any,
    columns: Any,
    inner_size: Any,
) -> Any:
    """``output[targets[offset + i * len(columns) + j]] -= dot(rows[i], columns[j])`` for all i, j.

    `rows` and `columns` are tuples of pointers to `inner_size` vectors each. The accumulators stay
    in registers.
    """
    vector_type = output.vector_type

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        output_pointer, target_pointer, start, row_pointers, column_pointers, term_count = arguments
        zero = context.get_value_type(vector_type)(None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(len(rows) * len(columns))]
        with cgutils.for_range(builder, term_count) as loop:
            row_values, column_values = (
                [
                    _load_vector(builder, builder.gep(pointer, [loop.index]), vector_type)
                    for pointer in cgutils.unpack_tuple(builder, pointers)
                ]
                for pointers in (row_pointers, column_pointers)
            )
            products = [
                builder.fmul(row_value, column_value, flags=_FAST_MATH_FLAGS)
                for row_value in row_values
                for column_value in column_values
            ]
            for total, product in zip(sums, products, strict=True):
                new_total = builder.fadd(builder.load(total), product, flags=_FAST_MATH_FLAGS)
                builder.store(new_total, total)
        tile_targets = builder.gep(target_pointer, [start])
        for index, total in enumerate(sums):
            target = builder.load(builder.gep(tile_targets, [start.type(index)]))
            address = builder.gep(output_pointer, [target])
            result = builder.fsub(_load_vector(builder, address, vector_type), builder.load(total))
            _store_vector(builder, address, result, vector_type)
        return context.get_dummy_value()

    return types.none(output, targets, types.intp, rows, columns, types.intp), generate_code
