"""The run-time side of AOTAutograd. Unlike `aot`, it imports nothing that Dynamo has not."""

import dataclasses
import inspect
import io
import pickle
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from dynabackend.torch_api import replacing, require, required
from dynabackend.torch_api.ops import compile_lock

with required():
    from torch._functorch import config
    from torch._functorch._aot_autograd import runtime_wrappers
    from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
    from torch._guards import TracingContext, tracing
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import _disable_current_modes

    without_autocast = torch._C._DisableAutocast
    _mark: Any = getattr(runtime_wrappers, "maybe_mark_dynamic_helper", None) or (
        runtime_wrappers.mark_dynamo_propagated_dynamic_indices
    )

require(config, "force_autograd_cache")
# An attribute of a result that tells later graphs which dims vary, which saves a recompilation.
_mark(_probe := SimpleNamespace(), {0})
(VARYING_DIMS,) = vars(_probe)
BOXED_FLAG = "_boxed_call"  # set on a function that takes its arguments as one list
# The outermost of the wrappers, and the `autograd.Function` of a training graph.
Wrapped = tuple[Callable[..., Any], Any]


@required()
def from_tracing(name: str) -> Any:
    """Return an attribute of the current `TracingContext`, or None if there is no context."""
    return getattr(context, name) if (context := TracingContext.try_get()) else None


has_trial_run = partial(from_tracing, "fakify_first_call")  # DDP's, with fake tensors


def is_compiling_ahead() -> bool:
    """Return whether `aot_compile` has called the backend, and wants a result that it can save."""
    return config.force_autograd_cache


@required()
def compiled_function(earlier: Collection[type]) -> Any:
    """Return the `autograd.Function` of the training graph that was traced last.

    Only closures refer to it, so it is found among the subclasses that are not in `earlier`.
    """
    for function in reversed(torch.autograd.Function.__subclasses__()):
        if function not in earlier and hasattr(function, "compiled_fw"):
            require(function, "metadata", "maybe_subclass_metadata")
            return function
    raise AttributeError("no new subclass of autograd.Function has the attribute 'compiled_fw'")


@contextmanager
def recording_wrappers() -> Iterator[list[bytes | Exception]]:
    """Yield a list that gets, for each graph traced, its wrappers pickled or why they cannot be.

    They are taken where AOTAutograd would fill its own cache. That cache is of no use here: its key
    takes longer to compute than a small model takes to trace. The caller holds the compile lock.
    """
    from torch._functorch._aot_autograd import graph_compile

    recorded: list[bytes | Exception] = []

    def spy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)  # it takes the fake tensors out of the metadata
        try:
            recorded.append(_pickled(inspect.signature(original).bind(*args, **kwargs).arguments))
        except Exception as error:
            recorded.append(error.with_traceback(None))
        return result

    names = ("_cache_inference_info", "_cache_autograd_info")
    originals = {name: vars(graph_compile)[name] for name in names if name in vars(graph_compile)}
    with replacing(graph_compile, **{name: partial(spy, x) for name, x in originals.items()}):
        yield recorded


class TorchPickler(pickle.Pickler):
    """Left to itself, pickle finds a memory format in whichever module first imported torch."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.memory_format | torch.qscheme):
            return pkgutil.resolve_name, (str(value).replace(".", ":"),)
        return NotImplemented


class _Pickler(TorchPickler):
    def reducer_override(self, value: Any) -> Any:
        # The fakes that are left stand for effect tokens, of which only the number matters.
        return (
            (type(None), ()) if isinstance(value, FakeTensor) else super().reducer_override(value)
        )


def _pickled(given: dict[str, Any]) -> bytes:
    settings = given["aot_config"]
    if settings.num_params_buffers:
        raise ValueError("the graph has parameters or buffers that are not among its inputs")
    if any(type(x).__name__ == "BackwardState" for x in given.get("flat_args", ())):
        raise ValueError("the graph has hooks that need compiled autograd")
    dropped = ["decompositions", "aot_autograd_arg_pos_to_source", "partition_fn"]
    dropped += ["fw_compiler", "bw_compiler", "inference_compiler"]
    fields = {
        "settings": dataclasses.replace(settings, **dict.fromkeys(dropped)),
        "metadata": given["fw_metadata"],
        "subclasses": given["maybe_subclass_meta"],
        "outermost": given["wrappers"],
        "saved_count": given.get("num_fw_outs_saved_for_bw"),
        "saved_sizes": given.get("num_symints_saved_for_bw"),
        "detached": given.get("_indices_of_inps_to_detach", []),
    }
    with _disable_current_modes():
        _Pickler(file := io.BytesIO()).dump(fields)
    return file.getvalue()


@required()
def rewrapped(pickled: bytes, runs: Mapping[str, Any], backward_module: Any) -> Wrapped:
    """Wrap boxed functions as tracing did: for mutations, views, subclasses and autograd.

    The pickle suits only the version of torch that made it. `backward_module` gives that graph.
    """
    known, trains = SimpleNamespace(**pickle.loads(pickled)), "backward" in runs
    torchs: Any = runtime_wrappers
    subclasses = {"maybe_subclass_meta": known.subclasses}
    inner = [
        torchs.EffectTokensWrapper(),
        torchs.AOTDispatchSubclassWrapper(
            fw_only=None,
            trace_joint=False,
            num_fw_outs_saved_for_bw=known.saved_count,
            **subclasses,
        ),
        torchs.FunctionalizedRngRuntimeWrapper(return_new_outs=not trains),
    ]
    common = {"disable_amp": torch._C._is_any_autocast_enabled()}
    common["indices_of_inps_to_detach"] = known.detached
    if not trains:
        inner.append(torchs.RuntimeWrapper(trace_joint=False, **common))
    forward, function = runs["forward" if trains else "inference"], None
    for wrapper in inner:
        forward = wrapper.post_compile(forward, known.settings, runtime_metadata=known.metadata)
        setattr(forward, BOXED_FLAG, True)
    if trains:
        with compile_lock:
            earlier = set(torch.autograd.Function.__subclasses__())
            forward = _autograd_function(
                compiled_fw_func=forward,
                compiled_bw_func=runs["backward"],
                num_symints_saved_for_bw=known.saved_sizes,
                backward_state_indices=[],
                lazy_backward_info=torchs.CachedAutogradLazyBackwardCompileInfo(backward_module),
                aot_config=known.settings,
                fw_metadata=known.metadata,
                try_save_cache_entry=None,
                **subclasses,
                **common,
            )
            function = compiled_function(earlier)
    boxed, _ = torchs.post_compile(
        known.outermost, forward, known.settings, runtime_metadata=known.metadata
    )
    return lambda *args: boxed(list(args)), function


def _autograd_function(**given: Any) -> Any:
    make: Any = runtime_wrappers.AOTDispatchAutograd.post_compile
    if spec := getattr(runtime_wrappers, "AOTDispatchAutogradCompileSpec", None):
        given["bw_compiler"] = None
        return make(spec(**{field.name: given[field.name] for field in dataclasses.fields(spec)}))
    return make(num_symints_saved_for_bw_=given.pop("num_symints_saved_for_bw"), **given)


@required()
def tangent_counts(function: Any) -> dict[int, int]:
    """Return, for each output of a training graph's function that has tangents, how many."""

    def count(layout: Any) -> int:
        return sum(map(count, layout.attrs.values())) if hasattr(layout, "attrs") else 1

    metadata = function.metadata
    kinds = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
    mutated = [metadata.input_info[n] for n in metadata.mutated_inp_runtime_indices]
    has_tangent = [info.mutates_data and info.requires_grad for info in mutated]
    has_tangent += [
        info.output_type in kinds
        and getattr(info, "requires_grad_for_backward", info.requires_grad)
        for info in metadata.output_info
    ]
    has_tangent += [True] * metadata.num_intermediate_bases
    slots = [slot for slot, has in enumerate(has_tangent) if has]
    counts = [*map(count, metadata.subclass_tangent_meta)]
    return dict(zip(slots, counts, strict=True)) if len(slots) == len(counts) else {}


@required()
def gradient_parts(function: Any) -> list[slice]:
    """Return, for each input of such a function, which results of the graph make its gradient."""
    if function.maybe_subclass_metadata is None:
        return [slice(n, n + 1) for n in range(len(function.metadata.input_info))]
    return [
        slice(x.flat_tensor_start_idx, x.flat_tensor_start_idx + x.arg_count)
        if hasattr(x, "attrs")
        else slice(x.unwrapped_idx, x.unwrapped_idx + 1)
        for x in function.maybe_subclass_metadata.grad_input_metas
    ]


@required()
def choose_backward(function: Any, choose: Callable[[Any], Callable[..., Any] | None]) -> None:
    """Have each backward pass run the boxed function that `choose` gives for its `ctx`, if any."""
    usual = function._backward_impl

    def run(ctx: Any, args: list[Any]) -> Any:
        if (chosen := choose(ctx)) is None:
            return usual(ctx, args)
        ctx.maybe_clear_saved_tensors()
        with without_autocast():
            return chosen(args)

    function._backward_impl = staticmethod(run)


@required()
def tangent_tests(function: Any) -> dict[int, Callable[[Any], bool]]:
    """Return, for each output with a tangent, a test of whether the graph takes one as it is.

    There are none if the graph has other inputs than sizes, saved tensors and plain tangents.
    """

    def test(traced: Any) -> Callable[[Any], bool]:
        form, strides = traced.memory_format, tuple(traced.stride or ())
        if form is None:
            return lambda x: type(x) is torch.Tensor and x.stride() == strides
        return lambda x: type(x) is torch.Tensor and x.is_contiguous(memory_format=form)

    metadata = function.metadata
    counts = ["num_opaque_objects_saved_for_bw", "num_tensors_saved_with_no_vc_check"]
    counts += ["num_backward_tokens", "num_graphsafe_rng_states", "is_rng_op_functionalized"]
    if function.maybe_subclass_metadata or any(getattr(metadata, x, 0) for x in counts):
        return {}
    pairs = zip(tangent_counts(function), metadata.subclass_tangent_meta, strict=False)
    return {slot: test(traced.memory_format) for slot, traced in pairs}


def plain_forward(function: Any) -> Callable[..., Any]:
    """Return a short `forward` for such a function, if it has no aliased results and no streams."""
    metadata, run, sizes = (
        function.metadata,
        function.compiled_fw,
        function.num_symints_saved_for_bw,
    )
    count, outputs = metadata.num_outputs, [*enumerate(metadata.output_info)]
    constant = [
        n for n, x in outputs if issubclass(x.raw_type, torch.Tensor) and not x.requires_grad
    ]

    def forward(ctx: Any, *args: Any) -> Any:
        results = [*run([*args])]
        end = len(results) - sizes
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[count:end]])
        ctx.symints, ctx._tensors_no_vc_check, ctx.opaque_objects = results[end:], [], []
        for n in metadata.unsafe_view_out_indices:
            results[n] = torch.ops.aten._unsafe_view.default(results[n], results[n].shape)
        ctx.mark_non_differentiable(*map(results.__getitem__, constant))
        ctx._materialize_non_diff_grads = False
        return tuple(results[:count])

    return forward


def run_backward(ctx: Any, run: Any, tangents: list[Any], slots: Collection[int]) -> Any:
    """Call the boxed backward graph of such a function, unless it needs streams or hooks."""
    if getattr(ctx, "_external_objects", None) or ctx._compiled_autograd_backward_state:
        return None
    args = [*ctx.symints, *ctx.saved_tensors, *map(tangents.__getitem__, slots)]
    tangents.clear()
    ctx.maybe_clear_saved_tensors()
    with without_autocast():
        return tuple(run(args))


class BareContext:
    """Stands in for the `ctx` of a training graph's function, outside autograd."""

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        pass


def saved_by(ctx: Any) -> list[Any]:
    """Return the tensors and then the numbers that a training graph has saved, in its order."""
    return [*ctx.saved_tensors, *getattr(ctx, "_tensors_no_vc_check", ()), *ctx.symints]


def without_alias_check(call: Callable[..., Any]) -> Callable[..., Any]:
    """Skip AOTAutograd's check of custom ops, which refuses subclasses that wrap no tensors."""

    def unchecked(*args: Any) -> Any:
        with config.patch(check_custom_op_aliasing=False):  # or else the next call would make it
            return call(*args)

    return unchecked
