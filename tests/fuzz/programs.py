"""Random programs of views, broadcasts, outer products, reductions, mutation and None arguments.

Inputs hold small integers, so most values are exact in any order of addition. Ops that would turn
a rounding difference into a different answer, such as argmax, are given exact values only.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 130, 300]
LARGEST = 60_000
DTYPES = [torch.float32] * 8 + [torch.float64, torch.int64, torch.int32, torch.bfloat16]
DTYPES += [torch.float16, torch.uint8, torch.int8, torch.bool]
SPECIALS = [math.nan, math.inf, -math.inf, -0.0]
NAMESPACE = {"torch": torch, "F": F, "inf": math.inf}


@dataclass
class Program:
    source: str
    inputs: list

    @property
    def function(self):
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def __str__(self):
        kinds = [x if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in self.inputs]
        return f"{self.source}\n# inputs: {kinds}"


class Generator:
    def __init__(self, random):
        self.random = random
        self.numbers = torch.Generator().manual_seed(random.randrange(1 << 30))
        self.sizes = [random.choice(SIZES) for _ in range(3)] + [random.choice(SIZES[:7])]
        self.has_specials = random.random() < 0.15
        self.inputs = {}
        self.values = {}
        self.inexact = set()
        self.lines = []

    def program(self):
        for _ in range(self.random.randint(1, 3)):
            self.new_input([self.size() for _ in range(self.random.choice([0, 1, 2, 2, 2, 3, 3]))])
        for _ in range(self.random.randint(2, 14)):
            self.step()
        made = [name for name in self.values if name not in self.inputs] or list(self.values)
        results = {made[-1], *(self.random.choice(made) for _ in range(self.random.randint(0, 3)))}
        self.lines.append(f"return {', '.join(sorted(results))},")
        body = "".join(f"    {line}\n" for line in self.lines)
        return Program(f"def program({', '.join(self.inputs)}):\n{body}", [*self.inputs.values()])

    def size(self):
        return 0 if self.random.random() < 0.005 else self.random.choice(self.sizes)

    def new_input(self, shape, dtype=None, low=-3, high=4):
        random, shape = self.random, list(shape)
        while math.prod(shape) > LARGEST:
            shape[random.randrange(len(shape))] = 3
        order = sorted(
            range(len(shape)), key=lambda _: random.random() if random.random() < 0.3 else 0
        )
        steps = [random.choice([1, 1, 1, 1, 1, 2, 3]) for _ in shape]
        full = [shape[dim] * steps[dim] for dim in order]
        x = torch.randint(low, high, full, generator=self.numbers).to(
            dtype or random.choice(DTYPES)
        )
        if self.has_specials and x.is_floating_point() and x.numel():
            for _ in range(3):
                x.view(-1)[random.randrange(x.numel())] = random.choice(SPECIALS)
        x = x.permute([order.index(dim) for dim in range(len(shape))])
        name = f"x{len(self.inputs)}"
        self.inputs[name] = x[tuple(slice(None, None, step) for step in steps)]
        self.values[name] = self.inputs[name].clone()
        return name

    def pick(self, exact=False):
        names = [name for name in self.values if not (exact and name in self.inexact)]
        return names[-1] if self.random.random() < 0.55 else self.random.choice(names)

    def partner(self, name):
        """A value that broadcasts with `name`."""
        shape = self.values[name].shape

        def fits(other):
            return all(
                a == b or 1 in (a, b) for a, b in zip(shape[::-1], other.shape[::-1], strict=False)
            )

        names = [other for other, value in self.values.items() if fits(value) and other != name]
        if names and self.random.random() < 0.8:
            return self.random.choice(names)
        return self.new_input([n if self.random.random() < 0.7 else 1 for n in shape])

    def dim(self, name):
        return self.random.randrange(max(1, self.values[name].ndim))

    def dims(self, name):
        rank = self.values[name].ndim
        return tuple(dim for dim in range(rank) if self.random.random() < 0.5) or (self.dim(name),)

    def step(self):
        kinds = [self.unary, self.view, self.joined, self.indexed, self.mutation, self.optional]
        kinds += [self.binary] * 4 + [self.reduction] * 3 + [self.outer, self.product] * 2
        kinds += [self.view, self.normalised, self.discrete, self.window]
        try:
            text, is_exact = self.random.choice(kinds)()
            value = eval(text, dict(NAMESPACE), {k: v.clone() for k, v in self.values.items()})
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return  # eager does not take it either
        used = compile(text, "", "eval").co_names
        is_exact = is_exact and self.inexact.isdisjoint(used)
        is_half = value.is_floating_point() and value.dtype.itemsize == 2
        if value.numel() > LARGEST * 4 or (is_half and not is_exact):
            return
        if (
            value.is_floating_point()
            and value.numel()
            and value.nan_to_num(0, 0, 0).abs().max() > 100
        ):
            if is_half:
                return
            text, value = (
                (f"({text}) % 7", value % 7) if is_exact else (f"({text}) / 512", value / 512)
            )
            if value.nan_to_num(0, 0, 0).abs().max() > 100:
                return
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        if ".add_(" in text or ".copy_(" in text or ".mul_(" in text:
            self.values = self.replayed()
        else:
            self.values[name] = value
        self.inexact.update([] if is_exact else [name])

    def replayed(self):
        values = {name: x.clone() for name, x in self.inputs.items() if x is not None}
        try:
            exec("\n".join(self.lines), dict(NAMESPACE) | dict.fromkeys(self.inputs), values)
        except RuntimeError:  # the operands overlap
            self.lines.pop()
            return self.values
        return values

    def unary(self):
        x, choice = self.pick(), self.random.choice
        if self.random.random() < 0.5:
            return choice(
                [f"{x}.float().tanh()", f"{x}.float().sin()", f"(-{x}.float().abs()).exp()"]
            ), False
        return choice(
            [f"-{x}", f"{x}.abs()", f"{x}.relu()", f"{x} * 2", f"{x} + 1", f"{x}.clone()"]
        ), True

    def binary(self):
        x = self.pick()
        y = self.partner(x)
        forms = [f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"torch.maximum({x}, {y})"]
        return self.random.choice(forms), True

    def discrete(self):
        x = self.pick(exact=True)
        y, dtype = self.partner(x), self.random.choice(DTYPES)
        if y in self.inexact:
            raise ValueError
        forms = [f"torch.where({x} > {y}, {x}, {y})", f"{x} == {y}", f"({x} > 0).to({dtype})"]
        forms += [f"{x}.argmax({self.dim(x)})", f"{x}.argmin()", f"{x}.min({self.dim(x)})[1]"]
        forms += [
            f"({x} > 2).any({self.dim(x)})",
            f"{x}.double()",
            f"{x}.argmin({self.dim(x)}, True)",
        ]
        return self.random.choice(forms), True

    def view(self):
        x, random = self.pick(), self.random
        shape, dim = list(self.values[x].shape), self.dim(x)
        start = random.randrange(shape[dim] + 1)
        length = random.randint(0, shape[dim] - start) or shape[dim] - start
        factor = random.choice([n for n in range(1, 33) if shape[dim] % n == 0])
        forms = [
            f"{x}.transpose({dim}, {self.dim(x)})",
            f"{x}.unsqueeze({dim})",
            f"{x}.narrow({dim}, {start}, {length})",
            f"{x}[..., {start % 2}::{random.randint(1, 5)}]",
            f"{x}.select({dim}, {start})",
            f"{x}.flatten({dim})",
            f"{x}.unflatten({dim}, ({factor}, -1))",
            f"{x}.reshape({shape[::-1]})",
            f"{x}.flip({dim})",
            f"{x}.expand({self.size()}, *{shape})",
            f"{x}.diagonal({random.randint(-2, 2)})",
            f"{x}.unfold({dim}, 3, 2)",
            f"{x}.contiguous()",
        ]
        return random.choice(forms), True

    def joined(self):
        x, random = self.pick(), self.random
        y, dim = self.partner(x), self.dim(x)
        forms = [
            f"torch.cat([{x}, {y}], {dim})",
            f"torch.cat([{x}, -{x}] * {random.randint(1, 3)}, {dim})",
            f"torch.stack([{x}, {x} * 2], {random.choice([dim, -1])})",
            f"F.pad({x}, ({random.randint(-1, 3)}, {random.randint(0, 18)}), value=1)",
            f"{x}.roll({random.randint(1, 9)}, {dim})",
            f"{x}.repeat_interleave(2, {dim})",
            f"{x}.cumsum({dim})",
        ]
        return random.choice(forms), True

    def indexed(self):
        x = self.pick()
        dim, shape = self.dim(x), self.values[x].shape
        kind = self.random.randrange(4)
        index = self.new_input(shape if kind < 2 else [self.size()], torch.int64, 0, shape[dim])
        self.inexact.discard(index)
        forms = [f"{x}.gather({dim}, {index})", f"{x}.scatter_add({dim}, {index}, {x})"]
        forms += [f"{x}.index_select({dim}, {index})", f"{x}.index_fill({dim}, {index}, 2)"]
        self.lines.append(f"{index} = {index}.clone()")  # so that no mutation takes it out of range
        return forms[kind], self.values[x].dtype.itemsize > 2

    def outer(self):
        x, y = self.pick(), self.pick()
        rows = self.new_input([self.size(), *self.values[x].shape[-1:]], self.values[x].dtype)
        forms = [
            f"{x}[..., None] * {y}.flatten()[:70]",
            f"{x}[..., None, :] - {rows}",
            f"({x}[..., None, :] - {rows}).square().sum(-1)",
            f"({x}[..., None, :] - {rows}).abs().sum(-1)",
        ]
        return self.random.choice(forms), True

    def product(self):
        x = self.pick()
        value = self.values[x]
        shape = self.random.choice([[], [self.size()], [self.size()]])
        batch = list(value.shape[:-2]) if shape and self.random.random() < 0.5 else []
        y = self.new_input([*batch, value.shape[-1], *shape], value.dtype)
        forms = [f"{x} @ {y}", f"{x} @ {y}", f"{x} @ {x}.mT", f"{x}.mT @ {x}"]
        if self.has_specials:  # libraries differ in whether they skip zeros
            raise ValueError
        return self.random.choice(forms), True

    def reduction(self):
        x, random = self.pick(), self.random
        dims, keep = self.dims(x), random.random() < 0.6
        if random.random() < 0.3:
            op = random.choice(["mean", "logsumexp", "var"])
            return f"{x}.float().{op}({dims}, keepdim={keep})", False
        return f"{x}.{random.choice(['sum', 'sum', 'amax', 'amin'])}({dims}, {keep})", True

    def normalised(self):
        x = self.pick()
        dims, dim = self.dims(x), self.dim(x)
        if self.random.random() < 0.4:
            return f"{x} - {x}.{self.random.choice(['amax', 'sum'])}({dims}, True)", True
        return f"{x}.float().{self.random.choice(['softmax', 'log_softmax'])}({dim})", False

    def window(self):
        random = self.random
        x = self.pick()
        if self.values[x].ndim != 3 or self.has_specials:
            raise ValueError
        size, channels = random.choice([1, 2, 3]), self.values[x].shape[0]
        groups = random.choice([1, 1, channels])
        weight = self.new_input(
            [random.choice([1, 2, 16, 20]) * groups, channels // groups, size, size], torch.float32
        )
        settings = f"stride={random.randint(1, 2)}, padding={random.randint(0, 1)}, groups={groups}"
        return f"F.conv2d({x}[None].float(), {weight}, {settings})[0]", True

    def mutation(self):
        x = self.random.choice([name for name in self.inputs if name in self.values])
        y = self.partner(x)
        if y in self.inexact:
            raise ValueError
        op = self.random.choice(["add_", "copy_", "mul_"])
        forms = [f"{x}.{op}({y} * 1) + 0", f"{x}[..., 1:].{op}({x}[..., :-1] * 1) + 0"]
        forms += [f"{x}.{op}({x}.amax({self.dims(x)}, True)) + 0", f"{x}.{op}({x}.flip(0)) + 0"]
        return self.random.choice(forms), True

    def optional(self):
        x = self.pick()
        if self.random.random() < 0.5:
            bound = self.partner(x)
        else:
            bound = f"x{len(self.inputs)}"
            self.inputs[bound] = None
            self.lines.append(f"assert {bound} is None")
            return f"{x}.clamp(None, 2)", True
        return f"{x}.clamp({bound}, None)", True
