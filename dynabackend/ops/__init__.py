"""One module for each family of ops. Importing this package fills the registry."""

import importlib
import pkgutil

from dynabackend.ops import registry

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

_BUILT_IN = dict(registry.LOWERINGS), dict(registry.DECOMPOSITIONS)


def is_unchanged() -> bool:
    """Return whether the tables are as this source fills them, which caches of graphs rely on."""
    return _BUILT_IN == (registry.LOWERINGS, registry.DECOMPOSITIONS)
