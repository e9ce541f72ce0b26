"""Turns a functional ATen graph into the typed graph, working forwards from the inputs' types.

None is folded here: it is an ordinary Python value to each lowering, which leaves out whatever
would have used it.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from dynabackend.errors import CompileError, Unsupported
from dynabackend.graph.graph import (
    Graph,
    Mutation,
    Node,
    Route,
    leaves,
    map_leaves,
    may_alias,
    tensors_in,
)
from dynabackend.graph.traced import ancestors
from dynabackend.graph.values import Assembled, Computed, Opaque, Stored, Tensor
from dynabackend.importing import scalars
from dynabackend.importing.exposure import Exposure, packet
from dynabackend.importing.meta import MetaKernels
from dynabackend.importing.reinplacing import InPlace, find_in_place_calls
from dynabackend.importing.scans import SCANS, ScanLowering
from dynabackend.importing.signature import Inputs, is_plain
from dynabackend.importing.splitting import is_complex_view
from dynabackend.ops.build import broadcast_at, define, scalar, with_strides
from dynabackend.ops.linalg.checks import check_factorisations
from dynabackend.ops.movement.determinism import check_determinism
from dynabackend.ops.registry import LIBRARY_OPS, LOWERINGS, Context, aten
from dynabackend.shapes.layout import broadcast_shapes, format_strides
from dynabackend.shapes.types import KERNEL_DTYPES, TensorType
from dynabackend.torch_api.linalg import raise_first_failure
from dynabackend.torch_api.ops import OpOverload, is_mutating

log = logging.getLogger(__name__)

REPLICATED = "dynabackend_replicated"  # the key in `fx.Node.meta` for `Node.replicated`
FIRST_SAVED = "dynabackend_first_saved"  # the key in the output node's for `Graph.first_saved`

_BOOKKEEPING = (
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten.sym_size,
    aten.sym_stride,
    aten.sym_numel,
    aten.sym_storage_offset,
)


class LoweringFailed(CompileError):
    """Raised when one op's lowering has a bug. The graph can be imported again without it."""

    def __init__(self, node: Node, cause: Exception) -> None:
        super().__init__(f"lowering {node.op_name} failed with {type(cause).__name__}: {cause}")
        self.node = node


def import_graph(
    module: fx.GraphModule, inputs: Inputs, context: Context, declined: Mapping[str, str]
) -> Graph:
    """Lower each node of an ATen graph, and return the typed graph.

    `declined` names the nodes to leave to ATen whatever their ops, each with the reason.
    """
    return _Importer(module, inputs, context, declined).run()


def _is_barrier(op: Any) -> bool:
    """Return whether no work may move across a call: it mutates, or it orders GPU streams."""
    if isinstance(op, OpOverload):
        return is_mutating(op) or op.namespace == "streams"
    return isinstance(op, InPlace) or getattr(op, "__name__", "") == "control_deps"


def _is_number(value: Any) -> bool:
    return type(value) is torch.Tensor and value.ndim == 0 and value.is_cpu and is_plain(value)


class _Importer:
    def __init__(
        self, module: fx.GraphModule, inputs: Inputs, context: Context, declined: Mapping[str, str]
    ) -> None:
        self.module = module
        self.env = inputs.env
        self.context = context
        self.declined = declined
        self.graph = Graph(inputs.env, list(inputs.values))
        self.meta = MetaKernels(inputs.env, self.graph.constants)
        self.values: dict[fx.Node, Any] = {}
        self.updates: dict[Stored, Tensor] = {}
        self.epoch = 0
        self.lowered: dict[Any, Any] = {}
        nodes = module.graph.nodes
        self.in_place = find_in_place_calls(module.graph, keeps_outputs=context.is_training)
        self.is_functional = not self.in_place and not any(
            _is_barrier(node.target) and not self._updates_input(node) for node in nodes
        )
        outputs = module.graph.output_node().all_input_nodes
        self.escaping = ancestors(outputs, lambda node: may_alias(node.target))
        self.exposure = Exposure(module.graph)

    def run(self) -> Graph:
        graph = self.graph
        for fx_node in self.module.graph.nodes:
            if fx_node.op == "placeholder":
                self.values[fx_node] = graph.inputs[len(graph.input_names)]
                graph.input_names.append(fx_node.name)
            elif fx_node.op == "get_attr":
                value = operator.attrgetter(fx_node.target)(self.module)
                self.values[fx_node] = self._constant(value)
            elif fx_node.op == "call_function":
                self.values[fx_node] = self._call(fx_node)
            elif fx_node.op == "output":
                graph.outputs = self._arguments(fx_node.args[0])
                graph.first_saved = fx_node.meta.get(FIRST_SAVED)
            else:
                raise CompileError(f"{fx_node.format_node()} is not an ATen-level node")
        graph.values = {node.name: value for node, value in self.values.items()}
        returned = graph.returned
        for target, value in self.updates.items():
            if value in returned:
                origin, value = value.origin, with_strides(value, value.strides)
                value.origin = origin
            returned.add(value)
            graph.mutations.append(Mutation(target, value))
        return graph

    def _arguments(self, args: Any) -> Any:
        return map_leaves(lambda a: self.values[a] if isinstance(a, fx.Node) else a, args)

    def _constant(self, value: Any) -> Stored | Opaque:
        held: Stored | Opaque = Opaque()
        if isinstance(value, torch.Tensor) and is_plain(value):
            kind = TensorType(tuple(value.shape), value.stride(), value.dtype, value.device)
            held = Stored(self.env, kind)
        self.graph.constants[held] = value
        return held

    def _call(self, fx_node: fx.Node) -> Any:
        args, kwargs = self._arguments((fx_node.args, fx_node.kwargs))
        if fx_node.target is operator.getitem and isinstance(args[0], list | tuple | dict):
            return args[0][args[1]]
        for tensor in tensors_in((args, kwargs)) if self.epoch else ():
            if (origin := tensor.base.origin) and origin.epoch < self.epoch:
                tensor.base.is_sealed = True
        op = fx_node.target
        if op is aten.lift_fresh_copy.default and _is_number(self.graph.constants.get(args[0])):
            literal = self.graph.constants[args[0]]  # kernels gain from knowing its value
            op, args = aten.full.default, ([], literal.tolist())
            kwargs = {"dtype": literal.dtype, "device": literal.device}
        node = Node(fx_node.name, op, args, kwargs, epoch=self.epoch)
        node.stack_trace = fx_node.meta.get("stack_trace")
        modules = fx_node.meta.get("nn_module_stack") or fx_node.meta.get("fwd_nn_module_stack")
        node.modules = tuple((modules or {}).values())
        node.replicated = fx_node.meta.get(REPLICATED, False)
        size = scalars.fold_integers(self.env, node)
        if size is not None:
            return size
        if scalars.is_python_arithmetic(node):
            derived = scalars.derive(self.env, node)
            if derived is not None:
                return derived
            return self._add(node, Route.PYTHON, scalars.run_time_result(self.env, node))
        if node.op is aten._local_scalar_dense.default and isinstance(args[0], Tensor):
            return self._item(node, _is_checked_nonnegative(fx_node))
        if node.op is aten._assert_scalar.default and args[0] is True:
            return None
        if node.op is check_factorisations:
            node.op = raise_first_failure  # which a warm start can call without importing any op
            return self._add(node, Route.PYTHON, None)
        try:
            return self._lower(node, fx_node)
        except Unsupported as refusal:
            node.reason = str(refusal)
        result = self.meta.result_of(node, fx_node.meta.get("val"))
        node.op = self.in_place.get(fx_node, node.op)
        if _is_barrier(node.op):
            node.epoch = self.epoch = self.epoch + 1
        is_python = packet(node.op) in _BOOKKEEPING or node.op is operator.getitem
        if is_python or is_complex_view(fx_node):
            return self._add(node, Route.PYTHON, result)
        return self._add(node, Route.LIBRARY if node.op in LIBRARY_OPS else Route.FALLBACK, result)

    def _add(self, node: Node, route: Route, result: Any) -> Any:
        node.route, node.result = route, result
        self.graph.adopt(node, result)
        self.graph.nodes.append(node)
        return result

    def _item(self, node: Node, is_nonnegative: bool = False) -> Any:
        kind = scalars.python_type(node.args[0].dtype)
        value = scalars.unknown(self.env, node, kind, is_nonnegative)
        if kind is int and is_nonnegative:
            self.env.require(value, ">=")
        return self._add(node, Route.PYTHON, value)

    def _read_size(self, node: Node, size: Tensor) -> Any:
        """Add the steps that compute a size of the node's result, and read it back."""
        self._add(replace(node, name=f"{node.name}_size"), Route.LOWERED, size)
        return self._read(node, size, is_nonnegative=True)

    def _read(self, user: Node, number: Tensor, is_nonnegative: bool = False) -> Any:
        item = Node(user.name, aten._local_scalar_dense.default, (number,), {}, epoch=self.epoch)
        return self._item(item, is_nonnegative)

    def _lower(self, node: Node, fx_node: fx.Node) -> Any:
        if self._updates_input(fx_node):
            return self._update(node)
        if node.name in self.declined:
            raise Unsupported(self.declined[node.name])
        if node.op in SCANS:
            return self._scan(node, fx_node)
        lowering = LOWERINGS.get(node.op)
        if lowering is None:
            raise Unsupported("" if node.op in LIBRARY_OPS else "it has no lowering")
        if self.exposure.needs_cloned_storage(fx_node, node.args):
            raise Unsupported("its result must keep the gaps and the offset of its first operand")
        scalars.require_int64(self.env, node)
        key = (node.op, node.replicated, _hashable((node.args, node.kwargs)))
        if self.is_functional and key in self.lowered and fx_node not in self.escaping:
            return self.lowered[key]
        args, kwargs = self._on_one_device(node)
        if lowering.takes_context:
            read_size, wanted = partial(self._read_size, node), _wanted(fx_node)
            args = (replace(self.context, read_size=read_size, wanted=wanted), *args)
        try:
            result = lowering.function(*args, **kwargs)
        except (Unsupported, RecursionError):
            raise
        except Exception as error:
            raise LoweringFailed(node, error) from error
        for tensor in tensors_in(result):
            self._check_supported(tensor)
        check_determinism(self.context, node, result)
        if not may_alias(node.op):
            result = map_leaves(lambda leaf: self._unshared(leaf, node), result)
        elif node.op is aten._unsafe_view.default:
            result.is_autograd_view = False
        self.lowered[key] = result
        return self._add(node, Route.LOWERED, result)

    def _scan(self, node: Node, fx_node: fx.Node) -> Any:
        def import_body(module: fx.GraphModule, values: list[Any]) -> Graph:
            try:
                return import_graph(module, Inputs(self.env, values, {}), self.context, {})
            except LoweringFailed as failure:
                raise LoweringFailed(node, failure) from failure

        context = replace(self.context, read_size=partial(self._read_size, node))
        lowering = ScanLowering(context, self.graph.constants, import_body, self.is_functional)
        return self._add(node, Route.LOWERED, lowering.run(node, _wanted(fx_node)))

    def _unshared(self, value: Any, node: Node) -> Any:
        if isinstance(value, Tensor) and value.base.serial < node.serial:
            return with_strides(value, format_strides(self.env, value.type, None))
        return value

    def _check_supported(self, value: Any) -> None:
        if isinstance(value, Opaque):
            raise Unsupported("an operand is not a plain strided tensor")
        if isinstance(value, Tensor):
            if value.dtype not in KERNEL_DTYPES:
                raise Unsupported(f"no kernels are generated for {value.dtype}")
            self.context.machine(value.device)

    def _on_one_device(self, node: Node) -> tuple[Any, Any]:
        """Return a node's arguments, with 0-D CPU tensors passed by value beside GPU tensors."""
        arguments = (node.args, node.kwargs)
        for leaf in leaves(arguments):
            self._check_supported(leaf)
        tensors = tensors_in(arguments)
        if len({tensor.device for tensor in tensors}) < 2:
            return arguments
        devices = {t.device for t in tensors if t.ndim or t.device.type != "cpu"}
        writes_first = packet(node.op) in (aten.copy, aten.fill)
        if len(devices) > 1 or (writes_first and tensors[0].device not in devices):
            raise Unsupported("its operands are on different devices")
        (device,) = devices

        def by_value(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.device == device:
                return leaf
            value = self._read(node, leaf)
            return define(self.env, device, (), lambda _: scalar(value, leaf.element))

        return map_leaves(by_value, arguments)

    @staticmethod
    def _updates_input(fx_node: fx.Node) -> bool:
        """Return whether a node is the final `copy_` by which AOTAutograd mutates an input."""
        if fx_node.target is not aten.copy_.default:
            return False
        target: Any = fx_node.args[0]
        return target.op == "placeholder" and all(user.op == "output" for user in fx_node.users)

    def _update(self, node: Node) -> Tensor:
        target, value = node.args[:2]
        if not self.is_functional:
            raise Unsupported("the graph has other mutating ops")
        self._check_supported(target)
        self._check_supported(value)
        if not isinstance(value, Tensor) or value.device != target.device:
            raise Unsupported("it copies between devices")
        if any(s == 0 and n != 1 for n, s in zip(target.shape, target.strides, strict=True)):
            raise Unsupported("elements of the destination share memory")
        is_ready = (value.shape, value.dtype) == (target.shape, target.dtype)
        if not (is_ready and isinstance(value, Computed | Assembled)):
            broadcast_shapes(self.env, target.shape, value.shape)
            element = lambda at: broadcast_at(node.args[1], at).to(target.element)
            strides = format_strides(self.env, target.type, None)
            value = define(self.env, target.device, target.shape, element, strides)
        self.updates[target] = self._add(node, Route.LOWERED, value)
        return target


def _wanted(fx_node: fx.Node) -> set[Any]:
    """Return the positions of those of an op's several results that are used."""
    return {x.args[1] for x in fx_node.users if x.target is operator.getitem and x.users}


def _is_checked_nonnegative(fx_node: fx.Node) -> bool:
    return any(
        user.target is operator.ge
        and user.args[0] is fx_node
        and type(user.args[1]) is int
        and user.args[1] >= 0
        and any(check.target is aten._assert_scalar.default for check in user.users)
        for user in fx_node.users
    )


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return _hashable(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    # 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0.
    return repr(value) if isinstance(value, int | float | complex) else value
