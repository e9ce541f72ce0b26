"""Runs a random program through eager and a target, with random plans and schedules."""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import sys
from random import Random
from unittest import mock

import torch

from dynabackend.errors import LeftToEager
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.planning import costs
from dynabackend.targets import memory
from dynabackend.targets.selection import targets_for
from dynabackend_codegen.staging import mask_bounds
from tests.fuzz.judge import faults
from tests.fuzz.programs import Generator, random_features
from tests.support import twin
from tests.tracing import Traced, through_aten

_C_LIBRARY = None if sys.platform == "win32" else ctypes.CDLL(None)


def _forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, earlier = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(earlier))
    else:
        assert _C_LIBRARY.mprotect(*page, 0) == 0


def guarded_empty(shape, strides, dtype, at_end=True):
    """A tensor next to a page that cannot be touched, filled with a pattern that stands out."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    length, page = count * dtype.itemsize, mmap.PAGESIZE
    usable = -(-length // page) * page
    block = mmap.mmap(-1, usable + 2 * page)
    block[page : page + usable] = b"\x7b" * usable
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    _forbid_page(address)
    _forbid_page(address + page + usable)
    offset = page + usable - length if at_end else page
    storage = torch.frombuffer(block, dtype=dtype, count=count, offset=offset).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)  # autograd sees no view


def random_policy(seed, boldness):
    """Returns a policy that departs from the preferred value of about `boldness` of its choices."""

    def policy(name, preferred, legal):
        options = list(legal())
        random = Random(f"{seed} {name} {preferred} {len(options)}")  # threads ask in any order
        is_split = ".split." in name
        if not options or random.random() >= boldness / (1 + 2 * is_split):
            return preferred
        return random.choice(options[:5] if ".tile." in name or is_split else options)

    return policy


def random_target(random, options, policy, device):
    """Returns a target so small that small programs take the paths of large ones."""
    target = targets_for(options)(device)
    machine = dataclasses.replace(
        target.machine,
        launch=target.machine.launch * random.choice([1e-5, 1e-2, 1]),
        cache_bytes=random.choice([64, 1 << 21]),
        local_bytes=random.choice([1024, 1 << 19]),
        serial_points=random.choice([1, 100, 1 << 15]),
        parallel_work=random.choice([1, 200, 5000, target.machine.parallel_work]),
    )
    if options.target == "reference":  # it has no schedules
        return dataclasses.replace(target, machine=machine)
    if target.language != "llvm":
        return dataclasses.replace(target, machine=machine, policy=policy)
    host = dataclasses.replace(target.host, l2_bytes=random.choice([256, 8192, 1 << 20]))
    return type(target)(machine, dataclasses.replace(host, cores=random.choice([2, 64])), policy)


@contextlib.contextmanager
def random_pipeline(random, options, observer, device):
    """Yields a compiler with random plans and schedules, and where it places the guard pages."""
    policy = random_policy(random.random(), random.choice([0, 0.1, 0.4]))
    target, at_end = random_target(random, options, policy, device), random.random() < 0.7
    patches = [
        (costs, "LARGEST_REGION", random.choice([10, 600, 600])),
        (mask_bounds, "SHORTEST_LOOP", random.choice([2, 2, 128])),
        (mask_bounds, "NEGLIGIBLE", random.choice([1e-3, 1e-3, 16])),
        (memory, "empty_on_cpu", lambda *layout: guarded_empty(*layout, at_end=at_end)),
    ]
    if target.language == "llvm":  # a machine with a GPU need not have llvmlite
        from dynabackend_codegen.cpu.schedule import splitting, staging

        patches.append((splitting, "COLUMN_BLOCK", random.choice([16, 1024])))
        patches.append((staging, "LONG_ROW", random.choice([16, 1 << 15])))
    targets = lambda place: target if place == device else None
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield Pipeline(options, observer, targets, policy).compile_captured, at_end


@dataclasses.dataclass
class Outcome:
    calls: int = 0  # that ran compiled and agreed with eager
    kernels: int = 0
    backward_kernels: int = 0
    skipped: str | None = None  # why the program says nothing of this compiler


def check_random_program(random, target_name="cpu"):
    """Returns how many kernels ran. It tests a target, which aliases do not reach."""
    features = random_features(random, without={"aliases"})
    return check_script(Generator(random, features, target_name).script()).kernels


def check_script(script, device="cpu"):
    namespace = {}  # Dynamo would look for its globals in a module of any name that it had
    exec(script, namespace)
    try:
        calls = [[_moved(x, device) for x in inputs] for inputs in namespace["calls"]]
        return check(namespace["program"], calls, device=device, **namespace["settings"])
    except Exception as error:
        error.add_note(f"\n{script}")
        raise


def _moved(x, device):
    """Returns the tensor on `device`, with its strides and what lies in their gaps."""
    if x is None or x.device.type == device:
        return x
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    moved = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    return moved.detach().requires_grad_(x.requires_grad)


def check(program, calls, target="cpu", decisions=0, reassociate=False, device="cpu", **settings):
    """Compiles `program` once, and raises if it differs from eager on the inputs of any call.

    `decisions` seeds the random plans and schedules. `settings` are the fields of `_Case`.
    """
    case, compilations, outcome = _Case(program, **settings), [], Outcome()
    options = Options(strict=True, target=target, reassociate=reassociate)
    device, observer = torch.empty(0, device=device).device, compilations.append
    with random_pipeline(Random(decisions), options, observer, device) as (backend, at_end):
        ours = case.compiled(backend)

        def guarded(x):
            return guarded_empty(x.shape, x.stride(), x.dtype, at_end).copy_(x) if x.is_cpu else x

        for number, inputs in enumerate(calls):
            if number and not ours.accepts([x for x in inputs if x is not None]):
                continue  # Dynamo would trace it again
            outcome.skipped = case.compare(ours, inputs, guarded)
            if outcome.skipped:
                break
            outcome.calls += 1
    if outcome.calls:
        outcome.skipped = None if compilations else "no graph reached the compiler"
        outcome.kernels = sum(len(done.kernels) for done in compilations)
        outcome.backward_kernels = sum(len(c.kernels) for c in compilations if c.role == "backward")
    return outcome


@dataclasses.dataclass
class _Case:
    program: object
    dynamic: bool = False
    create_graph: bool = False
    # Before the backward pass, every input and result that eager does not save is overwritten
    # through "detach", which autograd notices, or through "data", which it does not.
    update: str | None = None
    state: list | tuple = ()  # the positions of the inputs that are parameters or buffers
    # The program goes through Dynamo, and a fault of AOTAutograd's is no excuse.
    whole_backend: bool = False

    def compiled(self, compiler):
        if self.whole_backend:
            return _InModule(self, functools.partial(_or_eagerly, compiler))
        return _InModule(self, compiler) if self.state else _Direct(self, compiler)

    def compare(self, ours, inputs, guarded):
        """Raises if `ours` is wrong. Returns the reason if this call cannot tell."""
        try:
            unsaved = self._unsaved(inputs) if self.update else ()
            expected = self._observe(self.program, inputs, lambda x: x, unsaved)
        except RuntimeError:  # the program overwrites a tensor that its backward pass needs
            return "eager raises"

        def again(prepare):
            return self._observe(self.program, inputs, prepare)

        def baseline():
            if self.whole_backend:
                return expected
            with contextlib.suppress(Exception):
                return self._observe(self.compiled(through_aten), inputs, lambda x: x, unsaved)

        try:
            actual = self._observe(ours, inputs, guarded, unsaved)
        except Exception:
            if baseline() is None:
                return "AOTAutograd raises on its own"
            raise
        if found := faults(actual, expected, again):
            traced = baseline()
            if traced and not faults(actual, traced, again):
                return "AOTAutograd differs on its own"
            raise AssertionError("\n".join(f"{name}: {text}" for name, text in found.items()))
        return None

    def _copies(self, inputs, prepare):
        copies = [x if x is None else prepare(twin(x.detach())) for x in inputs]
        for position, x in enumerate(inputs):
            if x is not None and x.requires_grad:
                copy = copies[position].detach()
                is_state = position in self.state
                copies[position] = torch.nn.Parameter(copy) if is_state else copy.requires_grad_()
        return copies

    def _unsaved(self, inputs):
        """Returns the names of the inputs and results whose memory eager does not save."""
        inputs, saved = self._copies(inputs, lambda x: x), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            named = _named(inputs, self.program(*inputs))
        storages = {x.untyped_storage().data_ptr() for x in saved}
        return [n for n, x in named.items() if x.untyped_storage().data_ptr() not in storages]

    def _observe(self, function, inputs, prepare, overwritten=()):
        """Returns the results, the inputs after the call and their gradients, by name."""
        inputs = self._copies(inputs, prepare)
        results = function(*inputs)
        named = _named(inputs, results)
        seen = {name: x.detach().clone() for name, x in named.items()}
        for name in overwritten:
            x = named[name].data if self.update == "data" else named[name].detach()
            x.fill_(5 if x.is_floating_point() else 0)  # an index stays in range
        sources = {n: x for n, x in _named(inputs, ()).items() if x.requires_grad}
        outputs, tangents = [], []
        for seed, x in enumerate(results):
            if x.requires_grad:
                tangent = torch.randint(-3, 4, x.shape, generator=torch.manual_seed(seed))
                tangent = tangent * (2 - 1j) if x.is_complex() else tangent
                outputs.append(x)
                tangents.append(prepare(tangent.to(x)))
        gradients = [None] * len(sources)
        if outputs:
            settings = {"allow_unused": True, "create_graph": self.create_graph}
            gradients = torch.autograd.grad(outputs, [*sources.values()], tangents, **settings)
        for (name, x), gradient in zip(sources.items(), gradients, strict=True):
            found = torch.zeros_like(x) if gradient is None else gradient.detach()
            seen[f"gradient of {name}"] = found
        return {
            name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
            for name, x in seen.items()
        }


def _or_eagerly(compiler, module, examples):
    try:
        return compiler(module, examples)
    except LeftToEager:
        return module.forward


def _named(inputs, results):
    named = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
    return named | {f"result {n}": x for n, x in enumerate(results)}


class _Direct:
    """Compiles a program without Dynamo, which is quicker."""

    def __init__(self, case, compiler):
        self.program, self.absent = case.program, []
        self.traced = Traced(self._with_nones, compiler, case.dynamic)
        self.accepts = self.traced.accepts

    def _with_nones(self, *tensors):
        given = iter(tensors)
        return self.program(*(None if is_absent else next(given) for is_absent in self.absent))

    def __call__(self, *inputs):
        self.absent = [x is None for x in inputs]
        return self.traced(*(x for x in inputs if x is not None))


class _InModule:
    """Compiles a program as a module, since only Dynamo marks parameters and buffers as such."""

    def __init__(self, case, compiler):
        self.case, self.compiler = case, compiler

    def __call__(self, *inputs):
        module, program, state = torch.nn.Module(), self.case.program, self.case.state
        for position in state:
            is_trained = isinstance(inputs[position], torch.nn.Parameter)
            register = module.register_parameter if is_trained else module.register_buffer
            register(f"x{position}", inputs[position])

        def forward(*given):
            return program(*[getattr(module, f"x{n}", x) for n, x in enumerate(given)])

        torch._dynamo.reset()
        run = torch.compile(
            forward, backend=self.compiler, fullgraph=not self.case.whole_backend, dynamic=False
        )
        return run(*(None if n in state else x for n, x in enumerate(inputs)))
