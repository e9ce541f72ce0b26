"""Hands a function to a backend as Dynamo would, without the time that Dynamo takes."""

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import LocalSource
from torch._functorch.compilers import nop
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def through_aten(module, examples):
    """This backend has nothing of ours in it, so it shows what AOTAutograd does on its own."""
    settings = {"partition_fn": default_partition, "keep_inference_input_mutations": True}
    return aot_autograd(fw_compiler=nop, **settings)(module, examples)


class Traced:
    """Compiles, at its first call, a function that takes tensors and returns a flat sequence."""

    def __init__(self, function, backend, dynamic=False):
        self.function, self.backend, self.dynamic = function, backend, dynamic
        self.env = ShapeEnv()
        self.examples = self.compiled = None

    def __call__(self, *tensors):
        if self.compiled is None:
            self.compile(*tensors)
        return self.compiled(*tensors)

    def compile(self, *tensors):
        mode = FakeTensorMode(shape_env=self.env)
        self.examples = [mode.from_tensor(x, static_shapes=not self.dynamic) for x in tensors]
        with tracing(TracingContext(mode)):
            self.compiled = self.backend(self._module(len(tensors)), self.examples)

    def accepts(self, tensors):
        """Returns whether what tracing assumed of the first call's sizes holds for these too."""
        sources = [LocalSource(f"t{n}") for n in range(len(tensors))]
        guards = self.env.produce_guards(self.examples, sources, ignore_static=False)
        # One at a time: torch would join them without brackets, and an `or` would void the rest.
        return all(self.env.evaluate_guards_expression(guard, tensors) for guard in guards)

    def _module(self, count):
        def call(*tensors):
            return tuple(self.function(*tensors))

        graph = fx.Graph()
        inputs = tuple(graph.placeholder(f"x{n}") for n in range(count))
        graph.output(graph.call_function(call, inputs))
        return fx.GraphModule(torch.nn.Module(), graph)
