"""Keeps deep recursion fast, on whichever thread compiles."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_ROOM_IN_WORDS = 1 << 16

Function = TypeVar("Function", bound=Callable[..., Any])


def with_stack_room(function: Function) -> Function:
    """Give a function and all that it calls one block of memory for their frames.

    CPython keeps frames in blocks of 16 KiB, and maps and unmaps one whenever a call crosses the
    end of the last. A hot loop that happens to lie there runs several times slower. A frame that
    is just too large for one size of block gets one twice as large, with the rest free.
    """

    def roomy(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_ROOM_IN_WORDS)
    return cast(Function, functools.wraps(function)(roomy))
