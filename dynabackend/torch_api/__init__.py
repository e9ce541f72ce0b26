"""Every use of torch's private API. Most are aliases, which cost nothing when they are called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from dynabackend_codegen.locks import undoing


@contextmanager
def required() -> Iterator[None]:
    """Report a failed import or look-up in the block as a mismatch with this version of torch."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        message = f"dynabackend does not work with torch {torch.__version__}: {error}"
        raise RuntimeError(message) from error


def require(owner: object, *paths: str) -> tuple[str, ...]:
    """Return the dotted attribute `paths`, having checked that `owner` has them."""
    with required():
        attrgetter(*paths)(owner)
    return paths


@contextmanager
def replacing(module: object, **values: Any) -> Iterator[None]:
    """Replace names in a module of torch's compiler. The caller holds the compile lock."""
    earlier = {name: getattr(module, name) for name in values}
    with undoing(lambda: vars(module).update(earlier)):
        vars(module).update(values)
        yield


def reader(sample: object, path: str) -> Callable[[Any], Any]:
    """Return a function that reads the attribute `path`, having tried it on `sample`."""
    return attrgetter(*require(sample, path))
