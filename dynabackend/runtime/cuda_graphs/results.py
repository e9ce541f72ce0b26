"""Takes a program's results apart at a capture, and puts them together again after each replay."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from dynabackend.torch_api.core import copy_all, reinterpret, storage_of


class _View(NamedTuple):
    position: int  # among the results
    source: int  # the position of an input, or the number of a block
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the start of the source
    dtype: torch.dtype


class Results:
    """Says where each result lies: in an input, or in a *block*, a whole storage of the graph's."""

    def __init__(
        self,
        results: Sequence[Any],
        args: Sequence[Any],
        steady: Collection[int],
        first_saved: int | None,
    ) -> None:
        """`steady` has the positions of the inputs whose addresses are the same at each replay."""
        self._container: Any = type(results)
        self._numbers = [None if isinstance(x, torch.Tensor) else x for x in results]
        self._inputs: list[tuple[int, int]] = []
        self._views_of_inputs: list[_View] = []
        self._views_of_blocks: list[_View] = []
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        places = {id(x): n for n, x in tensors.items()}
        owners: dict[Any, list[int]] = {}
        for n, x in tensors.items():
            owners.setdefault(storage_of(x), []).append(n)
        blocks: dict[Any, int] = {}
        self._firsts: list[int] = []  # for each block, the position of a result in it
        for position, x in enumerate(results):
            if not isinstance(x, torch.Tensor):
                continue
            if id(x) in places:
                self._inputs.append((position, places[id(x)]))
                continue
            if x.is_conj() or x.is_neg():
                raise RuntimeError("a result is a lazy conjugate or negation")
            source, offset, views = 0, x.storage_offset(), self._views_of_blocks
            if sharing := owners.get(storage_of(x)):
                source, views = sharing[0], self._views_of_inputs
                may_part = len(sharing) > 1 and any(n not in steady for n in sharing)
                if may_part or args[source].dtype != x.dtype:
                    raise RuntimeError("a result is a view of memory that several inputs share")
                offset -= args[source].storage_offset()
            elif (source := blocks.setdefault(storage_of(x), len(blocks))) == len(self._firsts):
                self._firsts.append(position)
            views.append(_View(position, source, (*x.shape,), x.stride(), int(offset), x.dtype))
        count = len(results) if first_saved is None else first_saved
        self._returned = sum(position < count for position in self._firsts)  # the first blocks

    def blocks_in(self, results: Sequence[Any]) -> list[torch.Tensor]:
        return [
            reinterpret(x, (x.untyped_storage().nbytes() // x.itemsize,), (1,), -x.storage_offset())
            for x in map(results.__getitem__, self._firsts)
        ]

    def assemble(
        self, blocks: list[torch.Tensor], args: Sequence[Any], copies_saved: bool
    ) -> tuple[Any, list[torch.Tensor]]:
        """Return a call's results, and those among them that still lie in `blocks`."""
        count = len(blocks) if copies_saved else self._returned
        if copies := [*map(torch.empty_like, blocks[:count])]:
            copy_all(copies, blocks[:count])
        blocks = [*copies, *blocks[count:]]
        results, saved = self._numbers.copy(), []
        for position, n in self._inputs:
            results[position] = args[n]
        for position, n, shape, strides, offset, _ in self._views_of_inputs:
            results[position] = args[n].as_strided(
                shape, strides, args[n].storage_offset() + offset
            )
        # Torch cannot tell whether autograd holds a block itself, but it sees any other tensor.
        for position, n, shape, strides, offset, dtype in self._views_of_blocks:
            block = blocks[n]
            results[position] = view = (
                reinterpret(block, shape, strides, offset)
                if dtype is block.dtype
                else block.new_empty(0, dtype=dtype).set_(
                    block.untyped_storage(), offset, shape, strides
                )
            )
            if n >= count:
                saved.append(view)
        return self._container(results), saved
