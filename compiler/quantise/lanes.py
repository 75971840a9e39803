"""A vector of 16 float32 or int32 lanes for numba, which does not vectorise a search by itself.

LLVM maps it to the registers of whatever CPU it runs on. Operators work lane by lane, a scalar
stands for itself in every lane, and a comparison of integers gives -1 or 0. For compiled code only.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

Lanes = Any
"""What annotations call a vector."""


class _Vector(numba.types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        vector = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES)
        super().__init__(manager, kind, vector)


_INTS, _FLOATS = _Vector(numba.int32), _Vector(numba.float32)
_LANE_NUMBERS = ir.VectorType(ir.IntType(32), LANES)(list(range(LANES)))


def _lane_by_lane(builder: Any, kind: Any, value_at: Callable[[Any], Any]) -> Any:
    vector = kind(None)
    for lane in _LANE_NUMBERS.constant:
        vector = builder.insert_element(vector, value_at(lane), lane)
    return vector


def _binary(operation: Any, on_ints: Any, on_floats: Any = None) -> None:
    def typed(_: Any, a: Any, b: Any) -> Any:
        kind = a if isinstance(a, _Vector) else b

        def lower(context: Any, builder: Any, _: Any, given: Any) -> Any:
            def widened(value: Any, own: Any) -> Any:
                if own == kind:
                    return value
                scalar = context.cast(builder, value, own, kind.dtype)
                return _lane_by_lane(builder, context.get_value_type(kind), lambda _: scalar)

            return (on_ints if kind == _INTS else on_floats)(builder, *map(widened, given, (a, b)))

        return kind(a, b), lower

    apply = intrinsic(typed)
    overload(operation)(
        lambda a, b: (lambda a, b: apply(a, b)) if {a, b} & {_INTS, _FLOATS} else None
    )


def _compared(relation: str) -> Any:
    return lambda builder, a, b: builder.sext(builder.icmp_signed(relation, a, b), a.type)


def _chosen(relation: str, compare: Any) -> Any:
    return lambda builder, a, b: builder.select(compare(builder, relation, a, b), a, b)


_Builder = ir.IRBuilder
_binary(operator.add, _Builder.add, _Builder.fadd)
_binary(operator.sub, _Builder.sub, _Builder.fsub)
_binary(operator.mul, _Builder.mul, _Builder.fmul)
_binary(operator.and_, _Builder.and_)
_binary(operator.or_, _Builder.or_)
_binary(operator.xor, _Builder.xor)
_binary(operator.lshift, _Builder.shl)
_binary(operator.rshift, _Builder.ashr)
_binary(operator.gt, _compared(">"))
_binary(operator.eq, _compared("=="))
_binary(min, _chosen("<", _Builder.icmp_signed), _chosen("<", _Builder.fcmp_ordered))
_binary(max, _chosen(">", _Builder.icmp_signed), _chosen(">", _Builder.fcmp_ordered))


def _unary(result: _Vector, instruction: Any) -> Callable[[Lanes], Lanes]:
    def lower(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return instruction(builder, given[0], context.get_value_type(result))

    return intrinsic(lambda _, vector: (result(vector), lower))  # type: ignore[no-any-return]


to_ints, to_floats = _unary(_INTS, _Builder.fptosi), _unary(_FLOATS, _Builder.sitofp)
bits_of, from_bits = _unary(_INTS, _Builder.bitcast), _unary(_FLOATS, _Builder.bitcast)


def _lane_numbers(_: Any) -> Any:
    return _INTS(), lambda *_: _LANE_NUMBERS


def _take(_: Any, source: Any, places: Any) -> Any:
    kind = _Vector(source.dtype)

    def lower(context: Any, builder: Any, _: Any, given: Any) -> Any:
        def value_at(lane: Any) -> Any:
            place = builder.extract_element(given[1], lane)
            if source == kind:
                return builder.extract_element(given[0], place)
            data = context.make_array(source)(context, builder, given[0]).data
            return builder.load(builder.gep(data, [place]))

        vector = context.get_value_type(kind)
        if source == kind and "+avx512f" in context.codegen().magic_tuple()[2]:
            # LLVM does not always see that the lanes add up to this one instruction.
            words = builder.bitcast(given[0], given[1].type), given[1]
            signature = ir.FunctionType(given[1].type, [given[1].type] * 2)
            name = "llvm.x86.avx512.permvar.si.512"
            permute = cgutils.get_or_insert_function(builder.module, signature, name)
            return builder.bitcast(builder.call(permute, words), vector)
        return _lane_by_lane(builder, vector, value_at)

    return kind(source, places), lower


def _row_at(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    array = signature.args[0]
    vectors = context.get_value_type(_Vector(array.dtype)).as_pointer()
    data = context.make_array(array)(context, builder, given[0]).data
    return builder.gep(builder.bitcast(data, vectors), [given[1]])


def _load(_: Any, array: Any, row: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_row_at(context, builder, signature, given), align=4)

    return _Vector(array.dtype)(array, numba.intp), lower


def _store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _row_at(context, builder, signature, given), align=4)

    return numba.void(array, numba.intp, vector), lower


lane_numbers: Callable[[], Lanes] = intrinsic(_lane_numbers)
take: Callable[[Any, Lanes], Lanes] = intrinsic(_take)
"""`take(source, places)` indexes a vector, or a contiguous array as if it were flat. Unchecked."""
load: Callable[[Any, int], Lanes] = intrinsic(_load)
"""`load(array, row)`, from a contiguous array, as if its rows had `LANES` elements."""
store: Callable[[Any, int, Lanes], None] = intrinsic(_store)
