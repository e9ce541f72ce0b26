"""The memory that one call may spend on pairwise values that it could also recompute."""

from __future__ import annotations

from collections.abc import Iterable

from dynabackend.graph.values import Tensor
from dynabackend.options import LIVE_MATRICES
from dynabackend.shapes.env import SizeEnv
from dynabackend_codegen.ir.sizes import Size, is_static, normal

_NEGLIGIBLE_BYTES = 1 << 20


class Budget:
    def __init__(self, env: SizeEnv, count: int) -> None:
        self._env, self._count = env, count
        self._spent: Size = 0
        self._granted: set[Tensor] = set()
        self.allowed: dict[Tensor, None] = {}

    def allows(self, tensor: Tensor) -> bool:
        """Return whether the tensor fits at this call's sizes, beside what has been spent."""
        env, size = self._env, tensor.type.nbytes
        # What may grow counts twice, or else each of many layers would soon need a new variant.
        needed = env.hint(normal(size + self._spent * (1 if is_static(self._spent) else 2)))
        fits = needed is not None and needed <= self._count and not env.is_general
        if fits or tensor in self._granted:
            self.allowed[tensor] = None
        elif self._spent == 0 and not env.is_general:
            env.at_most(size, self._count, False)  # a call in which it does fit gets another plan
        return tensor in self.allowed

    def spend(self, tensor: Tensor) -> None:
        if tensor not in self._granted:
            self._spent = normal(self._spent + tensor.type.nbytes)
            self._granted.add(tensor)

    def guard(self, temporaries: Iterable[Tensor], matrices: Iterable[Tensor]) -> None:
        """Keep a finished plan from the calls in which it would outgrow the budget.

        `matrices` are the values that can outgrow their sources. A temporary that grows as one of
        them does may have been stored only because it was small, whichever decision stored it.
        """
        env = self._env
        for size in dict.fromkeys([self._spent, *(tensor.type.nbytes for tensor in self.allowed)]):
            env.at_most(size, self._count, False)
        growths = {_growth(tensor) for tensor in matrices}
        largest: dict[Size, Size] = {}
        for tensor in temporaries:
            growth, size = _growth(tensor), tensor.type.nbytes
            if growth in growths and tensor not in self.allowed and env.hint(size):
                largest[growth] = max(largest.get(growth, 0), size, key=env.estimate)
        share = max(self._count // LIVE_MATRICES, _NEGLIGIBLE_BYTES)
        for size in (size for size in largest.values() if not is_static(size)):
            now = env.hint(size) or 0
            # Planning has seen it beyond its share and found no way round, so it asks again later.
            env.assume((share if now <= share or env.is_general else 2 * now) - size, ">=")


def _growth(tensor: Tensor) -> Size:
    """Return a tensor's number of elements without its constant factor."""
    numel = tensor.type.numel
    return 1 if is_static(numel) else numel.primitive()[1]
