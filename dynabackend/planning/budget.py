"""The memory that one call may spend on pairwise values that it could also recompute."""

from __future__ import annotations

from dynabackend.graph.values import Tensor
from dynabackend.planning.costs import nbytes
from dynabackend_codegen.ir.sizes import is_static

# A tensor of symbolic size is granted this many times its estimate, so that a variant lasts.
_HEADROOM = 4
_LEAST_GRANT = 16 << 20


class Budget:
    def __init__(self, count: int) -> None:
        self._left = count
        self._granted: set[Tensor] = set()
        self.allowed: set[Tensor] = set()

    def allows(self, tensor: Tensor) -> bool:
        """Return whether the tensor fits at this call's sizes, and guard on the answer."""
        size = tensor.type.numel * tensor.dtype.itemsize
        if tensor in self._granted or tensor.env.at_most(size, self._left, False):
            self.allowed.add(tensor)
        return tensor in self.allowed

    def spend(self, tensor: Tensor) -> None:
        if tensor not in self._granted:
            self._left -= self._grant(tensor)
            self._granted.add(tensor)

    def _grant(self, tensor: Tensor) -> int:
        wanted = nbytes(tensor)
        return min(
            wanted if is_static(tensor.type.numel) else max(wanted * _HEADROOM, _LEAST_GRANT),
            self._left,
        )
