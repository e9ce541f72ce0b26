"""Lowers our scan operators to recurrences, whose rounds are the imported bodies."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from torch import fx

from dynabackend.errors import Unsupported
from dynabackend.graph.graph import Graph, Node, Route, leaves, tensors_in
from dynabackend.graph.recurrence import Place, Recurrence, Round
from dynabackend.graph.traced import ancestors
from dynabackend.graph.values import Opaque, Tensor
from dynabackend.ops.linalg.matrices import LARGEST_SIDE
from dynabackend.ops.movement.determinism import assembled_for, must_not_race
from dynabackend.ops.movement.groups import FromMemory
from dynabackend.ops.recurrence import operators
from dynabackend.ops.recurrence.bodies import outputs_of
from dynabackend.ops.recurrence.scans import Scan, run_rescan, run_scan
from dynabackend.ops.registry import LIBRARY_OPS, Context, aten
from dynabackend.shapes.types import KERNEL_DTYPES

SCANS = (operators.scan, operators.rescan)
# Each program of a GPU would read a larger matrix at every step, where a library shares the work.
_LARGEST_WEIGHTS = 256 << 10

Importer = Callable[[fx.GraphModule, list[Any]], Graph]


class ScanLowering:
    def __init__(
        self, context: Context, bodies: Mapping[Any, Any], importer: Importer, is_functional: bool
    ) -> None:
        self._context, self._bodies, self._importer = context, bodies, importer
        self._is_functional = is_functional
        self._held: dict[Tensor, Place] = {}

    def run(self, node: Node, wanted: Container[Any]) -> list[Tensor | None]:
        *groups, length, reverse = node.args
        operands = [x for group in groups if not isinstance(group, Opaque) for x in leaves(group)]
        tensors = tensors_in(operands)
        has_objects = any(isinstance(x, Opaque) for x in operands)
        if has_objects or any(x.dtype not in KERNEL_DTYPES for x in tensors):
            raise Unsupported("no kernels are generated for one of its operands")
        if len(devices := {x.device for x in tensors}) != 1:
            raise Unsupported("its operands are on different devices")
        (device,) = devices
        self._context.machine(device)
        if isinstance(length, Tensor):
            length = self._context.read_size(length)
        loop = Recurrence(self._context.env, device, self._is_functional)
        if node.op is operators.scan:
            scan = self._scan(loop, self._context.is_training, *groups, length, reverse)
            return run_scan(loop, scan, wanted)
        first = self._scan(loop, True, *groups[:4], length, not reverse)
        second = self._scan(loop, False, *groups[4:], length, reverse)
        return run_rescan(loop, first, second, wanted)

    def _scan(self, loop: Recurrence, is_replayed: bool, *args: Any) -> Scan:
        body, carries, sequences, captured, length, reverse = args
        module = self._bodies[body]
        for x in tensors_in(captured):
            # As state, a constant is divided and laid out as the carry that it goes with.
            if x not in self._held and any(x.shape == each.shape for each in carries):
                self._held[x] = loop.held(x.shape, x.dtype)
                (start := loop.round()).write(self._held[x], start.part(x))

        def step(now: Round, state: list[Tensor], slices: list[Tensor]) -> Sequence[Tensor]:
            constants = [self._constant(now, x) for x in captured]
            graph = self._importer(module, [*state, *slices, *constants])
            self._check(graph, loop)
            now.graph.nodes += [node for node in graph.nodes if node.route is Route.LOWERED]
            if is_replayed and not self._context.machine(loop.device).matrix_units:
                # The backward pass must find the very states that the forward pass had.
                feeding = {node.name for node in ancestors(outputs_of(module)[: len(state)])}
                for node in graph.nodes:
                    node.replicated = node.name in feeding
            return graph.outputs

        return Scan(step, carries, sequences, length, reverse)

    def _constant(self, now: Round, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        place = self._held.get(value)
        return now.read(place) if place and place.type.strides == value.strides else now.take(value)

    def _check(self, graph: Graph, loop: Recurrence) -> None:
        for call in graph.calls:
            if call.op is not aten._assert_tensor_metadata.default:
                raise Unsupported(f"its body calls {call.op_name}: {call.reason or 'a library'}")
        for x in (x for node in graph.nodes for x in assembled_for(node, node.result)):
            if isinstance(x, FromMemory) or must_not_race(self._context, x):
                raise Unsupported("its body has a product over groups of rows")
        if not all(isinstance(x, Tensor) and x.device == loop.device for x in graph.outputs):
            raise Unsupported("its body returns something other than tensors on one device")
        factors = tensors_in([node.args for node in graph.nodes if node.op in LIBRARY_OPS])
        weights = (x.base for x in factors if x.base in graph.inputs or x.base.origin is None)
        # A matrix of few columns is a batch of small vectors, which programs share out.
        wide = (x for x in weights if x.ndim == 2 and x.env.estimate(x.shape[1]) > LARGEST_SIDE)
        largest = max((x.estimated_numel * x.dtype.itemsize for x in wide), default=0)
        if self._context.machine(loop.device).matrix_units and largest > _LARGEST_WEIGHTS:
            raise Unsupported("its products are large enough to fill the device at each step")
