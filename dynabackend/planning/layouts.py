"""Lays out the images between convolutions with their channels adjacent.

A convolution is fastest with vector lanes along its channels. Only kernels see a tensor that is not
an output or an operand of a call, and they address it by its indices, so its strides are free.
"""

from __future__ import annotations

from dataclasses import replace

from dynabackend.graph.graph import readers_of
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write, writes_of
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.costs import SHORT_EXTENT
from dynabackend.planning.findings import Analysis
from dynabackend.shapes.layout import memory_order, strides_in_order
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir.expr import Scan
from dynabackend_codegen.ir.index import Index, Var

_CHANNELS = 1


def move_channels(found: Analysis) -> None:
    """Change the strides of the tensors around convolutions, after undoing any earlier changes."""
    while found.former_types:
        _set_type(*found.former_types.popitem())
    context = found.context
    # `verify` hands what kernels store to ATen, with the strides that its ops expect.
    products = (Contraction.of(tensor) for tensor in found.tensors if not context.options.verify)
    convolutions: dict[Tensor, Contraction] = {
        each.tensor: each
        for each in products
        if each and each.is_convolution and context.machine(each.tensor.device).panel_bytes
    }
    for tensor, dim in _Chooser(found, convolutions).run() if convolutions else ():
        order = [*(n for n in memory_order(tensor.env, tensor.type) if n != dim), dim]
        if _innermost(tensor) != dim:
            found.former_types[tensor] = tensor.type
            _set_type(tensor, replace(tensor.type, strides=strides_in_order(tensor.shape, order)))


def _set_type(tensor: Tensor, kind: TensorType) -> None:
    """Give a tensor other strides, and have its writes walk along the new innermost dim."""
    tensor.type = kind
    if isinstance(tensor, Assembled) and (dim := _innermost(tensor)) is not None:
        tensor.writes = tuple(_with_innermost(write, dim) for write in tensor.writes)


def _with_innermost(write: Write, dim: int) -> Write:
    var = _variable_of(write.at[dim])
    if var not in write.over or any(var in at.free for n, at in enumerate(write.at) if n != dim):
        return write
    return replace(write, over=(*(other for other in write.over if other is not var), var))


def _innermost(tensor: Tensor) -> int | None:
    order = memory_order(tensor.env, tensor.type)
    return next((dim for dim in reversed(order) if tensor.shape[dim] != 1), None)


def _variable_of(index: Index) -> Var | None:
    """Return the variable of an index that is one variable plus an offset."""
    (atom, step), *others = index.terms or [(None, 0)]
    return atom if isinstance(atom, Var) and step == 1 and not others else None


def _links(tensor: Tensor) -> list[tuple[Tensor, dict[int, int]]]:
    """Return each source of a tensor, with the dim there that each of its own dims walks."""
    own = {_variable_of(at): dim for write in writes_of(tensor) for dim, at in enumerate(write.at)}
    own.pop(None, None)

    def walked(read: Read) -> dict[int, int]:
        return {own[var]: dim for dim, var in enumerate(map(_variable_of, read.at)) if var in own}

    least = tensor.estimated_numel / SHORT_EXTENT
    large = (read for read in tensor.reads if read.tensor.estimated_numel >= least)
    return [(read.tensor, walked(read)) for read in large]


class _Chooser:
    def __init__(self, found: Analysis, convolutions: dict[Tensor, Contraction]) -> None:
        tensors, stored = found.tensors, found.required
        self.tensors, self.convolutions = tensors, convolutions
        self.links = {x: _links(x) for x in tensors if not Contraction.of(x)}
        patched = {y for x in tensors if x.update for y in (x, x.update.under.base)}
        self.free = {
            x
            for x in tensors
            if isinstance(x, Computed | Assembled) and x.ndim > 2
            if not (x in stored or x in patched or any(isinstance(n, Scan) for n in x.nodes))
        }
        self.innermost: dict[Tensor, int] = {}

    def run(self) -> list[tuple[Tensor, int]]:
        movable = set(self.free)
        self._follow_fixed_readers()
        for tensor in self.tensors:
            if tensor in self.convolutions:
                self._seed(self.convolutions[tensor])
            elif tensor in self.free:
                self._follow_sources(tensor)
            elif tensor.ndim > 2 and _innermost(tensor) == _CHANNELS and tensor not in movable:
                self.innermost[tensor] = _CHANNELS
        for tensor in reversed(self.tensors):
            if tensor in self.convolutions:
                self._seed_operands(self.convolutions[tensor])
            for source, dims in self.links.get(tensor, ()) if tensor in self.innermost else ():
                self._choose(source, dims.get(self.innermost[tensor]))
        return [(tensor, dim) for tensor, dim in self.innermost.items() if tensor in movable]

    def _choose(self, tensor: Tensor, dim: int | None) -> None:
        length = 0 if dim is None else tensor.env.estimate(tensor.shape[dim])
        if dim is not None and length >= SHORT_EXTENT and tensor in self.free:
            self.innermost.setdefault(tensor, dim)

    def _follow_fixed_readers(self) -> None:
        """A tensor that only becomes a stored one takes its layout, so the two share a kernel."""
        readers = readers_of(self.tensors)
        for tensor in reversed(self.tensors):
            if tensor in self.free or not isinstance(tensor, Computed | Assembled):
                continue
            dim = self.innermost.get(tensor, _innermost(tensor))
            for source, dims in self.links.get(tensor, ()):
                is_step = source.ndim == tensor.ndim and not tensor.reductions
                is_step &= {*readers[source]} == {tensor} and not self._sums_windows(source)
                if is_step and source in self.free and dim in dims:
                    self.free.remove(source)
                    self.innermost[source] = dims[dim]

    def _sums_windows(self, tensor: Tensor) -> bool:
        """Return whether it is the gradient of a weight, whose filters lie along dim 0."""
        found = self.convolutions.get(tensor)
        return found is not None and found.tensor.over[0] in found.operands[1].free

    def _seed(self, found: Contraction) -> None:
        tensor, image = found.tensor, found.operands[0].tensor
        if self._sums_windows(tensor):
            if any(size != 1 for size in tensor.shape[2:]):
                self._choose(tensor, 0)
        elif not found.is_grouped or image in self.free or _innermost(image) == _CHANNELS:
            self._choose(tensor, _CHANNELS)

    def _seed_operands(self, found: Contraction) -> None:
        tensor, (image, other) = found.tensor, found.operands
        has_lanes = self.innermost.get(tensor) in (0, _CHANNELS)
        has_window = any(len(index.free) > 1 for index in image.at[2:])
        if has_lanes or (has_window and not found.is_grouped):
            self._choose(image.tensor, _CHANNELS)
        if self._sums_windows(tensor):
            self._choose(other.tensor, _CHANNELS)

    def _follow_sources(self, tensor: Tensor) -> None:
        for source, dims in self.links.get(tensor, ()):
            walking = {theirs: ours for ours, theirs in dims.items()}
            self._choose(tensor, walking.get(self.innermost.get(source, -1)))
