"""Says which accesses of a nest the CPU moves by whole blocks, if lanes run across records."""

from __future__ import annotations

from typing import Any

from dynabackend_codegen.ir.expr import Load
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.staging.records import plain_loads, records


def fields_of(nest: Nest) -> set[Load | Store]:
    runs: list[dict[int, Any]] = [*records(plain_loads(nest.nodes)), *records(nest.stores)]
    return {x for run in runs if len(run) > 2 for x in run.values()}
