"""Under the `freeze` option: the values that depend on nothing but parameters and buffers."""

from __future__ import annotations

from dynabackend.graph.graph import Graph, Route, sources_of, tensors_in
from dynabackend.graph.unknowns import unknowns_in
from dynabackend.graph.values import Computed, Tensor
from dynabackend.planning.analysis import Analysis

# The kernels that compute them belong to an epoch before all others, and run once.
FROZEN_EPOCH = -1


def frozen_values(graph: Graph, analysis: Analysis) -> set[Tensor]:
    """Return the tensors that are computed once. Those that would swell a weight are not."""
    frozen: set[Tensor] = {tensor for tensor in tensors_in(graph.inputs) if tensor.is_frozen}
    if not frozen:
        return frozen
    # The user or an unknown op could write to these, so each call makes its own.
    handed_out = [graph.outputs, [update.value for update in graph.mutations]]
    handed_out += [(n.args, n.kwargs) for n in graph.calls if n.route is not Route.LIBRARY]
    fresh = {tensor.base for tensor in tensors_in(handed_out)}
    fresh |= analysis.unpacked
    for tensor in (x for x in analysis.tensors if isinstance(x, Computed) and x.is_frozen):
        is_barred = tensor in fresh or tensor in analysis.pairwise or unknowns_in(tensor)
        if frozen.issuperset(sources_of(tensor)) and not is_barred:
            frozen.add(tensor)
    return frozen
