"""Questions that tests ask of a plan, and accuracy as judged against float64."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map

from dynabackend.graph.graph import tensors_in
from dynabackend_codegen.ir.expr import Apply, Reduce
from dynabackend_codegen.ir.sizes import estimate
from tests.support import assert_same, compile_strict, twin


def temporaries(compiled):
    """What is stored that is neither an output nor an input's new value."""
    found = []
    for compilation in compiled.compilations:
        plan, graph = compilation.plan, compilation.plan.graph
        stored = [tensor for launch in plan.launches for tensor in launch.written]
        stored += [t.base for t in tensors_in([node.result for node in graph.calls])]
        kept = {t.base for t in tensors_in([graph.outputs, graph.inputs])}
        found += [tensor for tensor in dict.fromkeys(stored) if tensor not in kept]
    return found


def largest_temporary(compiled):
    """In elements, at the sizes for which each variant was compiled."""
    return max((tensor.estimated_numel for tensor in temporaries(compiled)), default=0)


def is_in_place(compiled):
    plans = [compilation.plan for compilation in compiled.compilations]
    return all(
        update.value in plan.destinations for plan in plans for update in plan.graph.mutations
    )


def kernel_ops(compiled):
    return [launch.ops for launch in compiled.launches]


def nodes_of(compiled):
    """Every expression of every kernel, with the number of points of its loops."""
    for launch in compiled.launches:
        for nest in launch.kernel.nests:
            for node in nest.nodes:
                loops = node.free.union(node.over if isinstance(node, Reduce) else ())
                yield node, math.prod(estimate(var.extent, launch.kernel.hints) for var in loops)


def evaluations(compiled, prim):
    """How many distinct values of `prim` the kernels compute."""
    return sum(n for node, n in nodes_of(compiled) if isinstance(node, Apply) and node.prim is prim)


def largest_loop(compiled):
    return max(n for _, n in nodes_of(compiled))


def passes_over(compiled, numel):
    """How many kernels touch a tensor of at least `numel` elements."""
    touches = lambda launch: any(t.estimated_numel >= numel for t in launch.tensors)
    return sum(map(touches, compiled.launches))


def _widened(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(torch.float64, copy=True) if is_float else twin(value)


def assert_accurate(compiled, fn, *args, ulps=4):
    """Results and updated inputs err by at most twice what eager's do, or by a few ULP."""
    ours, theirs, exact = (tree_map(copy, args) for copy in (twin, twin, _widened))
    results = [tree_leaves((f(*a), a)) for f, a in ((compiled, ours), (fn, theirs), (fn, exact))]
    for number, (got, want, truth) in enumerate(zip(*results, strict=True)):
        if not (isinstance(want, torch.Tensor) and want.is_floating_point() and want.numel()):
            assert_same(got, want)
            continue
        assert_same(got, want, rtol=0, atol=math.inf)  # types, strides, NaNs and infinities
        error, eager_error = ((x - truth).nan_to_num(0, 0, 0).abs().max() for x in (got, want))
        floor = ulps * torch.finfo(want.dtype).eps * truth.nan_to_num(0, 0, 0).abs().max()
        assert error <= max(2 * eager_error, floor), f"result {number}: {error} vs {eager_error}"


def check_fused(fn, *args, kernels=None, **options):
    """Compiles `fn` into kernels alone, whose results are accurate."""
    compiled = compile_strict(fn, **options)
    assert_accurate(compiled, fn, *args)
    assert compiled.launches, "no kernel was generated"
    assert compiled.library_calls + compiled.fallbacks == []
    assert kernels is None or len(compiled.launches) == kernels, kernel_ops(compiled)
    return compiled
