"""Computes shapes and strides by the same rules as eager."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from dynabackend.errors import Unsupported
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import Shape, TensorType
from dynabackend_codegen.ir.sizes import Size, normal


def wrap_dim(dim: int, rank: int) -> int:
    """Return `dim` counted from the front. A 0-D tensor accepts 0 and -1."""
    rank = max(rank, 1)
    if type(dim) is not int or not -rank <= dim < rank:
        raise Unsupported(f"dim {dim} is out of range")
    return dim % rank


def wrap_dims(dims: int | Iterable[int], rank: int) -> list[int]:
    wrapped = [wrap_dim(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims)]
    if len(set(wrapped)) < len(wrapped):
        raise Unsupported("a dim is repeated")
    return wrapped if rank else []


def broadcast_shapes(env: SizeEnv, *shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != result[dim] and not env.is_one(size):
                result[dim] = size if result[dim] == 1 else env.unify(result[dim], size)
    return tuple(result)


def strides_in_order(shape: Shape, order: Iterable[int]) -> Shape:
    """Return dense strides, given the dims from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    step = 1
    for dim in reversed(list(order)):
        strides[dim] = step
        step = normal(step * shape[dim]) if shape[dim] != 0 else step
    return tuple(strides)


def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape)))


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def memory_order(env: SizeEnv, tensor: TensorType) -> list[int]:
    """Estimate the order of dims in memory, outermost first. It suits loops but not types."""
    return sorted(range(len(tensor.shape)), key=lambda dim: -env.estimate(tensor.strides[dim]))


def is_dense_in_order(env: SizeEnv, tensor: TensorType, order: Iterable[int]) -> bool:
    step = 1
    for dim in reversed(list(order)):
        if not env.is_one(tensor.shape[dim]):
            if not env.equal(tensor.strides[dim], step, if_unknown=False):
                return False
            step = normal(step * tensor.shape[dim])
    return True


def is_contiguous(env: SizeEnv, tensor: TensorType) -> bool:
    return 0 in tensor.shape or is_dense_in_order(env, tensor, range(len(tensor.shape)))


def is_channels_last(env: SizeEnv, tensor: TensorType) -> bool:
    rank = len(tensor.shape)
    return rank in (4, 5) and is_dense_in_order(env, tensor, channels_last_order(rank))


def is_dense(env: SizeEnv, tensor: TensorType) -> bool:
    """Return whether the elements fill a range of memory without gaps or overlap."""
    return 0 in tensor.shape or is_dense_in_order(env, tensor, memory_order(env, tensor))


def suggested_format(env: SizeEnv, tensor: TensorType) -> torch.memory_format:
    """Follow `Tensor.suggest_memory_format`, by which image ops choose their result's layout."""
    shape, strides, rank = tensor.shape, tensor.strides, len(tensor.shape)
    if rank not in (4, 5) or strides[1] == 0 or 0 in shape:
        return torch.contiguous_format
    reach = strides[1]
    for dim in reversed(channels_last_order(rank)):
        if env.less(strides[dim], reach, if_unknown=True):
            return torch.contiguous_format
        if dim == 0 and env.equal(reach, strides[1], if_unknown=False):
            return torch.contiguous_format
        reach = normal(strides[dim] * shape[dim])
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def format_strides(env: SizeEnv, like: TensorType, format: torch.memory_format | None) -> Shape:
    """Return the strides of `clone` and the `*_like` ops. None means `preserve_format`."""
    rank = len(like.shape)
    if format is None or format == torch.preserve_format:
        if is_dense(env, like):
            return like.strides
        return strides_in_order(like.shape, _iteration_order(env, like.shape, [like.strides]))
    if format == torch.contiguous_format:
        return contiguous_strides(like.shape)
    if rank != (4 if format == torch.channels_last else 5):
        raise Unsupported(f"{format} does not apply to rank {rank}")
    return strides_in_order(like.shape, channels_last_order(rank))


def elementwise_strides(
    env: SizeEnv, shape: Shape, operands: Sequence[TensorType], has_scalar: bool = False
) -> Shape:
    """Return the strides that TensorIterator gives to the result of an elementwise op."""
    if not has_scalar and all(operand.shape == shape for operand in operands):
        if all(is_contiguous(env, operand) for operand in operands):
            return contiguous_strides(shape)
        if len(shape) == 4 and all(is_channels_last(env, operand) for operand in operands):
            return strides_in_order(shape, channels_last_order(4))
        if len({operand.strides for operand in operands}) == 1 and is_dense(env, operands[0]):
            return operands[0].strides
    strides = [broadcast_strides(env, operand, shape) for operand in operands]
    return strides_in_order(shape, _iteration_order(env, shape, strides))


def broadcast_strides(env: SizeEnv, tensor: TensorType, shape: Shape) -> Shape:
    added = len(shape) - len(tensor.shape)
    return (0,) * added + tuple(
        0 if own != size and env.is_one(own) else stride
        for own, size, stride in zip(tensor.shape, shape[added:], tensor.strides, strict=True)
    )


def _iteration_order(env: SizeEnv, shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """Sort dims outermost first. The first operand that tells two dims apart decides."""

    def exceeds(a: Size, b: Size) -> bool:
        return a != b and env.less(b, a, if_unknown=env.estimate(a) > env.estimate(b))

    def is_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] != 0 and strides[b] != 0:
                if exceeds(strides[b], strides[a]):
                    return False
                if exceeds(strides[a], strides[b]) or exceeds(shape[a], shape[b]):
                    return True
        return None

    # The relation is not transitive, so this has to be eager's insertion sort, innermost first.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = is_outside(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif verdict is not None:
                break
    return order[::-1]
