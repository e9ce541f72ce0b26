"""Writes random programs of views, broadcasts, products, reductions, norms and mutation.

A program is the text of a script, so the one that a failure prints is the one that ran. An op that
would turn a rounding difference into a different answer, such as argmax or the gradient of relu,
is given only values that must have eager's bits.
"""

import enum
import math

import torch
import torch.nn.functional as F

from tests.conformance.outcomes import is_inexact
from tests.fuzz.aliases import UPDATES, random_alias
from tests.fuzz.inputs import EXTREME_FILLS, tensor
from tests.support import IS_OLD_TORCH, twin

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 130, 300]
LARGEST = 60_000  # elements in an input
LARGEST_FOR_A_GPU = 3_000  # Triton's interpreter is slow
FLOATS = [torch.float32] * 8 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool]
COMPLEX = [torch.complex64] * 3 + [torch.complex128]
NAMESPACE = {"torch": torch, "F": F, "tensor": tensor}

# The share of programs that have each feature. Only training programs have updates.
FEATURES = {"training": 0.4, "updates": 0.4, "view chain": 0.1, "extremes": 0.25, "dynamic": 0.12}
FEATURES |= {"complex": 0.12, "aliases": 0.15}

_SCRIPT = """\
import torch
import torch.nn.functional as F

from tests.fuzz.harness import check
from tests.fuzz.inputs import tensor


def program({names}):
{body}

calls = [
{calls}]
settings = {settings}
if __name__ == "__main__":
    print(check(program, calls, **settings))
"""


class Grade(enum.IntEnum):
    """Says how closely a value must follow eager's."""

    WHOLE = 0  # it holds small integers, whose sums are exact in any order
    SAME = 1  # it has eager's bits
    ROUNDED = 2


def moved(grade):
    return grade


def summed(grade):
    return Grade.WHOLE if grade is Grade.WHOLE else Grade.ROUNDED


def rounded(grade):
    return Grade.ROUNDED


def random_features(random, without=()):
    features = {x for x, share in FEATURES.items() if x not in without and random.random() < share}
    features -= {"extremes"} if "complex" in features else set()
    features -= {"extremes", "dynamic", "updates"} if "aliases" in features else set()
    return features if "training" in features else features - {"updates"}


class Generator:
    """Builds a program line by line, and keeps a line only if eager runs it in every call.

    An extent is a tuple with one size for each call. Each kind of step returns its text and a
    function that gives its result's grade from the worst grade of its operands.
    """

    def __init__(self, random, features, target="cpu"):
        self.random, self.features, self.target = random, features, target
        self.largest = LARGEST if target in ("cpu", "reference") else LARGEST_FOR_A_GPU
        self.is_training = "training" in features
        self.is_dynamic = "dynamic" in features
        self.is_extreme = "extremes" in features
        self.is_complex = "complex" in features
        count = 3 if self.is_dynamic else 1
        self.sizes = [self.extent(sizes, count) for sizes in (SIZES, SIZES, SIZES, SIZES[:7])]
        self.has_specials = random.random() < 0.15 and not self.is_complex
        self.has_fractions = random.random() < 0.3
        self.inputs = {}  # for each name, the text that makes it in each call
        self.trained = []  # the values that depend on an input which requires grad
        self.calls = [{} for _ in range(count)]  # the values by name
        self.grades = {}
        self.lines = []
        self.observed = []  # these values are always returned

    def extent(self, sizes, count):
        # Tracing fixes a size of 1, so it would not serve the other calls.
        return tuple(self.random.sample(sizes[1:] if count > 1 else sizes, count))

    def fixed(self, size):
        return (size,) * len(self.calls)

    def script(self):
        random = self.random
        for _ in range(random.randint(1, 3)):
            rank = random.choice([0, 1, 2, 2, 2, 3, 3])
            dtype = random.choice(FLOATS) if self.is_training or self.is_extreme else None
            dtype = random.choice(COMPLEX) if self.is_complex else dtype
            self.new_input([self.size() for _ in range(rank)], dtype)
        count = random.randint(2, 8 if self.is_training or self.is_dynamic else 14)
        chain_at = random.randrange(count) if "view chain" in self.features else None
        for position in range(count):
            if position == chain_at:
                self.view_chain()
            self.step(self.any_kind())
            if "aliases" in self.features and position in (0, count - 1):
                self.update_through_aliases()
        made = [name for name in self.grades if name not in self.inputs] or list(self.grades)
        results = {made[-1], *(random.choice(made) for _ in range(random.randint(0, 3)))}
        results.update(self.observed)
        results.update([name for name in self.trained if name in made][-1:])
        self.lines.append(f"return ({', '.join(sorted(results))},)")
        calls = (
            "".join(f"        {text},\n" for text in call)
            for call in zip(*self.inputs.values(), strict=True)
        )
        return _SCRIPT.format(
            names=", ".join(self.inputs),
            body="".join(f"    {line}\n" for line in self.lines),
            calls="".join(f"    [\n{call}    ],\n" for call in calls),
            settings=self.settings(),
        )

    def settings(self):
        random = self.random
        settings = {"target": self.target, "decisions": random.randrange(1 << 30)}
        if self.is_dynamic:
            settings["dynamic"] = True
        if "aliases" in self.features:
            settings["whole_backend"] = True
        # This option gives up the bounds on rounding, so it gets programs that need none.
        is_whole = max(self.grades.values()) is Grade.WHOLE and not self.has_specials
        if random.random() < 0.4 and is_whole:
            settings["reassociate"] = True
        if self.is_training and random.random() < 0.1:
            settings["create_graph"] = True
        if "updates" in self.features:
            settings["update"] = random.choice(["detach", "data"])
            if not self.is_dynamic:  # Dynamo fixes the sizes of parameters
                settings["state"] = [n for n in range(len(self.inputs)) if random.random() < 0.5]
        return settings

    def size(self):
        return self.fixed(0) if self.random.random() < 0.005 else self.random.choice(self.sizes)

    def shape(self, name):
        return list(zip(*(call[name].shape for call in self.calls), strict=True))

    def dtype(self, name):
        return self.calls[0][name].dtype

    def new_input(self, shape, dtype=None, fill=None, indexing=None):
        """With `indexing`, the input holds indices into a dim of that extent."""
        random, shape = self.random, list(shape)
        while any(math.prod(sizes) > self.largest for sizes in zip(*shape, strict=True)):
            shape[random.randrange(len(shape))] = self.fixed(3)
        dtype = dtype or random.choice([*COMPLEX, *FLOATS[6:9]] if self.is_complex else DTYPES)
        fill = fill or (self.any_fill() if is_inexact(dtype) else "whole")
        order = sorted(
            range(len(shape)), key=lambda _: random.random() if random.random() < 0.3 else 0
        )
        steps = [random.choice([1, 1, 1, 1, 1, 2, 3]) for _ in shape]
        is_trained = self.is_training and (not self.trained or random.random() < 0.6)
        extras = {
            "order": order != sorted(order) and order,
            "steps": set(steps) - {1} and steps,
            "specials": dtype.is_floating_point and self.has_specials,
            "grad": is_inexact(dtype) and is_trained,
        }
        keywords = "".join(f", {key}={value}" for key, value in extras.items() if value)
        texts = [
            f"tensor({[extent[n] for extent in shape]}, {dtype}, "
            f"{range(indexing[n]) if indexing else fill!r}, {random.randrange(1000)}{keywords})"
            for n in range(len(self.calls))
        ]
        values = [eval(text, dict(NAMESPACE)).detach() for text in texts]
        name = f"x{len(self.inputs)}"
        self.inputs[name] = texts
        self.trained += [name] if extras["grad"] else []
        self.define(name, values, Grade.WHOLE if fill == "whole" else Grade.SAME)
        return name

    def any_fill(self):
        if self.is_extreme:
            return self.random.choice([*EXTREME_FILLS, "normal", "normal", "whole"])
        return "normal" if self.has_fractions else "whole"

    def define(self, name, values, grade):
        # Whether eager fuses the steps of a complex product depends on how it was built.
        self.grades[name] = summed(grade) if values[0].is_complex() else grade
        for call, value in zip(self.calls, values, strict=True):
            call[name] = value

    def pick(self, worst=Grade.ROUNDED):
        names = [name for name, grade in self.grades.items() if grade <= worst]
        return names[-1] if self.random.random() < 0.55 else self.random.choice(names)

    def as_float(self, name):
        if self.dtype(name).is_complex:
            return name
        is_kept = self.dtype(name).is_floating_point and self.random.random() < 0.7
        return name if is_kept else f"{name}.float()"

    def takes_kinks(self, *names):
        """Returns whether these values may go into an op whose gradient jumps, such as abs."""
        return not self.is_training or all(self.grades[name] <= Grade.SAME for name in names)

    def partner(self, name, worst=Grade.ROUNDED):
        """Returns a value that broadcasts with `name`."""
        shape, one = self.shape(name), self.fixed(1)

        def fits(other):
            pairs = zip(shape[::-1], self.shape(other)[::-1], strict=False)
            return self.grades[other] <= worst and all(a == b or one in (a, b) for a, b in pairs)

        names = [other for other in self.grades if other != name and fits(other)]
        if names and self.random.random() < 0.8:
            return self.random.choice(names)
        return self.new_input([n if self.random.random() < 0.7 else one for n in shape])

    def dim(self, name):
        return self.random.randrange(max(1, len(self.shape(name))))

    def dims(self, name):
        rank = len(self.shape(name))
        return tuple(dim for dim in range(rank) if self.random.random() < 0.5) or (self.dim(name),)

    def any_kind(self):
        kinds = [self.joined, self.indexed, self.mutation, self.optional, self.discrete]
        kinds += [self.window, self.weighted, self.nearest, self.masked, self.ranked, self.patched]
        kinds += [self.unary, self.view, self.outer, self.product, self.normalised] * 2
        kinds += [self.binary] * 4 + [self.reduction] * 3
        if self.is_complex:  # the others cast to real types, or have no complex form
            kinds = [self.joined, self.indexed, self.mutation, self.patched, self.outer]
            kinds += [self.unary, self.view, self.product, self.binary, self.reduction] * 2
            kinds += [self.on_parts] * 6
        if self.is_extreme:
            kinds += [self.normalised, self.weighted, self.reduction] * 3
        return self.random.choice(kinds)

    def step(self, kind):
        try:
            text, grading = kind()
            used = [name for name in compile(text, "", "eval").co_names if name in self.grades]
            if kind == self.mutation:  # a refused update must leave no trace
                self.evaluate(text, [{n: call[n].clone() for n in used} for call in self.calls])
            values = self.evaluate(text, self.calls)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return  # eager does not take it either
        grade = grading(max(self.grades[name] for name in used))
        if any(value.numel() > 4 * self.largest for value in values):
            return
        if grade is Grade.WHOLE and any(map(_is_large, values)):
            if values[0].is_complex():
                return
            text, values = f"({text}) % 7", [value % 7 for value in values]
            if values[0].dtype.itemsize == 2:  # it may have been rounded
                return
        elif not self.is_extreme and any(map(_is_large, values)):
            text, values = f"({text}) / 512", [value / 512 for value in values]
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.define(name, values, grade)
        if is_inexact(values[0].dtype) and kind != self.mutation and {*used} & {*self.trained}:
            self.trained.append(name)

    def evaluate(self, text, calls):
        return [eval(text, dict(NAMESPACE), call) for call in calls]

    def unary(self):
        x, choice = self.pick(), self.random.choice
        if self.random.random() < 0.5:
            f = self.as_float(x)
            forms = [f"{f}.tanh()", f"{f}.sin()", f"(-{f}.square()).exp()", f"{f}.sigmoid()"]
            forms += [f"F.silu({f})", f"({f}.square() + 1).{choice(['rsqrt', 'sqrt', 'log'])}()"]
            return choice(forms), rounded
        forms = [f"-{x}", f"{x} * 2", f"{x} + 1", f"{x}.clone()"]
        forms += [f"{x}.abs()", f"{x}.relu()"] * self.takes_kinks(x)
        return choice(forms), moved

    def on_parts(self):
        """Goes between real and complex values. No argument comes near a branch cut."""
        x = self.pick()
        y, right = self.partner(x), f"({x} * {x}.conj() + {x} + 1)"
        if self.dtype(x).is_complex:
            exact = [f"{x}.real", f"{x}.imag", f"{x}.conj()", f"{x}.conj().imag", f"{x} * 1j"]
            exact += [f"torch.view_as_real({x})", f"{x}.conj() * {y}", f"{x} ** 2", f"{x}.mH"]
            others = [f"{right}.{name}()" for name in ("log", "sqrt", "abs", "angle", "sgn")]
            others += [f"{y} / {right}", f"{right} ** (0.3 - 0.2j)", f"(-{right}).exp()"]
        else:
            exact = [f"torch.complex({x}, {y})", f"{x} * (1 - 2j)"]
            exact += [f"torch.view_as_complex(torch.stack([{x}, -{x}], -1))"]
            others = [f"(0.5j * {x}).exp()", f"torch.polar({x} * {x} + 1, {y})"]
        return self.random.choice([(x, moved) for x in exact] + [(x, rounded) for x in others])

    def binary(self):
        x = self.pick()
        y = self.partner(x)
        if self.random.random() < 0.1:
            return f"{x} / ({self.as_float(y)}.square() + 1)", lambda grade: max(grade, Grade.SAME)
        forms = [f"{x} + {y}", f"{x} - {y}", f"{x} * {y}"]
        forms += [f"torch.maximum({x}, {y})"] * self.takes_kinks(x, y)
        return self.random.choice(forms), moved

    def discrete(self):
        x = self.pick(Grade.SAME)
        y, dtype, dim = self.partner(x, Grade.SAME), self.random.choice(DTYPES), self.dim(x)
        forms = [f"torch.where({x} > {y}, {x}, {y})", f"{x} == {y}", f"({x} > 0).to({dtype})"]
        forms += [f"{x}.argmax({dim})", f"{x}.argmin()", f"{x}.min({dim})[1]"]
        forms += [f"({x} > 2).any({dim})", f"{x}.double().clone()", f"{x}.argmin({dim}, True)"]
        return self.random.choice(forms), moved

    def view(self, x=None):
        x, random = x or self.pick(), self.random
        dim = self.dim(x)
        extent = self.shape(x)[dim]
        start = random.randrange(min(extent) + 1)
        length = random.randint(0, min(extent) - start) or f"{x}.shape[{dim}] - {start}"
        factor = random.choice([n for n in range(1, 33) if math.gcd(*extent) % n == 0])
        forms = [
            f"{x}.transpose({dim}, {self.dim(x)})",
            f"{x}.unsqueeze({dim})",
            f"{x}.narrow({dim}, {start}, {length})",
            f"{x}[..., {start % 2}::{random.randint(1, 5)}]",
            f"{x}.select({dim}, {start})",
            f"{x}.flatten({dim})",
            f"{x}.unflatten({dim}, ({factor}, -1))",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.flip({dim})",
            f"{x}.expand({self.size()[0]}, *{x}.shape)",
            f"{x}.diagonal({random.randint(-2, 2)})",
            f"{x}.unfold({dim}, 3, 2)",
            f"{x}.contiguous()",
        ]
        return random.choice(forms), moved

    def view_chain(self):
        random = self.random
        if random.random() < 0.6:  # many divisors give many reshapes that do not cancel
            self.new_input([self.fixed(random.choice([30, 210, 360])), self.sizes[-1]])
        for _ in range(random.randint(3, 6) if self.is_dynamic else random.randint(6, 30)):
            self.step(self.link)

    def link(self):
        x, random = list(self.grades)[-1], self.random
        if random.random() < 0.15:
            return self.view(x)
        count = math.gcd(*(call[x].numel() for call in self.calls))
        rows = random.choice([n for n in range(2, 64) if count % n == 0] or [1])
        inner = random.choice([n for n in range(1, 16) if count // rows % n == 0])
        forms = [f"{x}.reshape({rows}, -1).t()"] * 3
        forms += [f"{x}.reshape({rows}, -1, {inner}).permute({random.sample(range(3), 3)})"] * 2
        forms += [f"{x}.reshape(-1, {rows}).flip(1)", f"{x}.reshape(-1, {rows}).roll(1, 0)"]
        return random.choice(forms), moved

    def joined(self):
        x, random = self.pick(), self.random
        dim = self.dim(x)
        if random.random() < 0.15:
            return f"{x}.cumsum({dim})", summed
        if random.random() < 0.15:
            return f"torch.cat([{x}, {self.partner(x)}], {dim})", moved
        forms = [
            f"torch.cat([{x}, -{x}] * {random.randint(1, 3)}, {dim})",
            f"torch.stack([{x}, {x} * 2], {random.choice([dim, -1])})",
            f"F.pad({x}, ({random.randint(-1, 3)}, {random.randint(0, 18)}), value=1)",
            f"{x}.roll({random.randint(1, 9)}, {dim})",
            f"{x}.repeat_interleave(2, {dim})",
        ]
        return random.choice(forms), moved

    def indexed(self):
        x = self.pick()
        dim, shape = self.dim(x), self.shape(x)
        kind = self.random.randrange(4)
        index = self.new_input(shape if kind < 2 else [self.size()], torch.int64, None, shape[dim])
        forms = [f"{x}.gather({dim}, {index})", f"{x}.scatter_add({dim}, {index}, {x})"]
        forms += [f"{x}.index_select({dim}, {index})", f"{x}.index_fill({dim}, {index}, 2)"]
        if kind != 1:
            return forms[kind], moved
        is_half = self.dtype(x).is_floating_point and self.dtype(x).itemsize == 2
        return forms[kind], rounded if is_half else summed

    def outer(self):
        x, random = self.pick(), self.random
        if random.random() < 0.25:
            return f"{x}[..., None] * {self.pick()}.flatten()[:70]", moved
        rows = self.new_input([self.size(), *self.shape(x)[-1:]], self.dtype(x))
        self.refuse_larger(x, rows)
        difference = f"{x}[..., None, :] - {rows}"
        forms = [(difference, moved), (f"({difference}).square().sum(-1)", summed)]
        forms += [(f"({difference}).abs().sum(-1)", summed)] * self.takes_kinks(x)
        return random.choice(forms)

    def refuse_larger(self, x, rows):
        if any(call[x].numel() * len(call[rows]) > 16 * self.largest for call in self.calls):
            raise ValueError

    def nearest(self):
        """The gradient finds the nearest row by comparing sums that it computes again."""
        x = self.pick()
        if self.is_extreme:  # large values would make all the distances tie
            raise ValueError
        rows = self.new_input([self.size(), *self.shape(x)[-1:]], torch.float32, "normal")
        self.refuse_larger(x, rows)
        return f"({x}[..., None, :] - {rows}).square().sum(-1).amin(-1)", rounded

    def product(self):
        x, random = self.pick(), self.random
        if self.has_specials:  # libraries differ in whether they skip zeros
            raise ValueError
        if random.random() < 0.5:
            return random.choice([f"{x} @ {x}.mT", f"{x}.mT @ {x}"]), summed
        shape, columns = self.shape(x), random.choice([[], [self.size()], [self.size()]])
        batch = shape[:-2] if columns and random.random() < 0.5 else []
        return f"{x} @ {self.new_input([*batch, shape[-1], *columns], self.dtype(x))}", summed

    def reduction(self):
        x, random = self.pick(), self.random
        dims, keep, f = self.dims(x), random.random() < 0.6, self.as_float(x)
        if random.random() < (0.7 if self.is_extreme else 0.3):
            forms = [f"{f}.{op}({dims}, keepdim={keep})" for op in ("mean", "logsumexp", "var")]
            smooth = [f"{f}.std({dims}, keepdim={keep})", f"{f}.norm(2, {dims}, {keep})"]
            return random.choice(forms + smooth * self.takes_kinks(x)), rounded
        if self.takes_kinks(x) and random.random() < 0.5:
            return f"{x}.{random.choice(['amax', 'amin'])}({dims}, {keep})", moved
        return f"{x}.sum({dims}, {keep})", summed

    def normalised(self):
        x, random = self.pick(), self.random
        dims, dim, f = self.dims(x), self.dim(x), self.as_float(x)
        forms = [(f"{x} - {x}.sum({dims}, True)", summed)]
        forms += [(f"{x} - {x}.amax({dims}, True)", moved)] * self.takes_kinks(x)
        texts = [f"{f}.softmax({dim})", f"{f}.softmax({dim})", f"{f}.log_softmax({dim})"]
        texts += [f"F.layer_norm({f}, {x}.shape[-1:])", f"F.rms_norm({f}, {x}.shape[-1:])"]
        texts += [f"F.batch_norm({f}, None, None, training=True)"]
        return random.choice(forms + [(text, rounded) for text in texts])

    def weighted(self):
        """A softmax that feeds a sum is computed in one pass."""
        x, random = self.pick(), self.random
        if random.random() < 0.5 and not self.has_specials:
            values = self.new_input([self.shape(x)[-1], self.sizes[-1]], torch.float32)
            return f"{x}.float().softmax(-1) @ {values}", rounded
        factors = " * ".join([self.partner(x)] * random.randint(1, 2))
        return f"({self.as_float(x)}.softmax(-1) * {factors}).sum(-1)", rounded

    def masked(self):
        """Masked terms of a reduction may be skipped."""
        x, random = self.pick(), self.random
        f, reach = f"{x}.float()", random.choice([1, 3, 20])
        row, column = (f"torch.arange({x}.shape[{dim}], device={x}.device)" for dim in (-2, -1))
        ahead = f"({column} - {row}[:, None])"
        masks = [f"{ahead} > {random.randint(-2, 2)}", f"{ahead}.abs() > {reach}"]
        masks += [f"({ahead} > 0) | ({ahead} < -{reach})", f"{ahead} // {reach} != 0"]
        if random.random() < 0.25:
            lengths = self.new_input([self.shape(x)[-2]], torch.int64, None, self.shape(x)[-1])
            masks = [f"{column} >= {lengths}[:, None]"]
        mask, dim = random.choice(masks), random.choice([-1, -1, -2])
        fill = random.choice(["-torch.inf", "torch.finfo(torch.float32).min", "-1e9"])
        filled, y = f"{f}.masked_fill({mask}, {fill})", self.partner(x)
        if random.random() < 0.3:
            filled = f"({f} + torch.where({mask}, {fill}, 0))"
        forms = [f"({f}.masked_fill({mask}, 0) * {y}).sum({dim})"]
        forms += [f"({filled}.softmax({dim}) * {y}).sum({dim})"] * 2
        forms += [f"{filled}.amax({dim}).clamp(-9)"] * (not self.is_training)
        return random.choice(forms), rounded

    def ranked(self):
        """Which of two equal values is chosen is not defined, so only values are compared."""
        if self.is_training or self.random.random() < 0.5:
            return self.ordered()
        x, random = self.pick(), self.random
        k, dim, largest = random.choice([1, 2, 3, 5, 10, 40]), self.dim(x), random.random() < 0.5
        forms = [f"{x}.topk({k}, {dim}, {largest})[0]", f"{x}.kthvalue({k}, {dim})[0]"]
        forms += [f"{x}.gather({dim}, {x}.topk({k}, {dim}, {largest})[1])"]
        forms += [f"{x}.sort({dim}, {largest})[0]", f"{x}.median()", f"{x}.nanmedian()"]
        return f"{random.choice(forms)} + 0", moved

    def ordered(self):
        """A stable sort, a median and a search define their positions, and so their gradients."""
        x, random = self.pick(Grade.SAME), self.random
        dim, side = self.dim(x), random.choice([0, 0, 1])
        both = f"{x}.sort(dim={dim}, stable=True, descending={random.random() < 0.5})"
        y = f"{self.partner(x)}.expand_as({x})"
        forms = [f"{both}[{side}]", f"{x}.median({dim}, {random.random() < 0.5})[{side}]"] * 2
        forms += [f"{x}.nanmedian({dim})[0] + 0", f"{both}[1].argsort({dim})"]
        forms += [f"{y}.scatter({dim}, {both}[1], {y})", f"{y}.gather({dim}, {both}[1])"]
        forms += [f"torch.searchsorted({x}.sort(stable=True)[0], {x} + 1, right={bool(side)})"]
        if not (self.is_training or self.is_extreme or IS_OLD_TORCH) and random.random() < 0.15:
            return f"{self.as_float(x)}.quantile({random.choice([0.25, 0.9])}, {dim})", rounded
        return random.choice(forms), moved

    def patched(self):
        """A chain of small updates may be made in place."""
        x, random = self.pick(), self.random
        dim, text = self.dim(x), f"({x} * 2)"
        if random.random() < 0.3 and self.dtype(x).itemsize > 2:
            index = self.new_input([self.shape(x)[dim]], torch.int64, None, self.shape(x)[dim])
            return f"{text}.index_add({dim}, {index}, {x})", summed
        for _ in range(random.choice([1, 2, 6])):
            source, target = (random.randrange(min(self.shape(x)[dim])) for _ in range(2))
            text = f"{text}.select_scatter({x}.select({dim}, {source}), {dim}, {target})"
        return text, moved

    def window(self):
        x, random = self.pick(), self.random
        if len(self.shape(x)) != 3 or self.has_specials:
            raise ValueError
        size, channels = random.choice([1, 2, 3]), self.shape(x)[0]
        is_depthwise = random.random() < 0.3
        groups = channels if is_depthwise else self.fixed(1)
        count = random.choice([1, 2, 16, 20])
        shape = [tuple(count * n for n in groups), self.fixed(1) if is_depthwise else channels]
        weight = self.new_input([*shape, self.fixed(size), self.fixed(size)], torch.float32)
        settings = f"stride={random.randint(1, 2)}, padding={random.randint(0, 1)}"
        settings += f", groups=len({x})" * is_depthwise
        return f"F.conv2d({x}[None].float(), {weight}, {settings})[0]", summed

    def mutation(self):
        random = self.random
        names = [name for name in self.inputs if name in self.grades and name not in self.trained]
        x = random.choice([name for name in names if "range" not in self.inputs[name][0]])
        y = self.partner(x, self.grades[x])
        if self.grades[y] > self.grades[x]:  # the views of `x` have its grade too
            raise ValueError
        op = random.choice(["add_", "copy_", "mul_"])
        forms = [f"{x}.{op}({y}.detach() * 1)", f"{x}[..., 1:].{op}({x}[..., :-1] * 1)"]
        forms += [f"{x}.{op}({x}.amax({self.dims(x)}, True))", f"{x}.{op}({x}.flip(0))"]
        return f"{random.choice(forms)} + 0", moved

    def update_through_aliases(self):
        """Updates a new tensor or an input through views or other aliases, or under them."""
        random, (values,) = self.random, self.calls
        inputs = [name for name in self.inputs if name in self.grades and name not in self.trained]
        inputs = [name for name in inputs if "range" not in self.inputs[name][0]]
        source = start = random.choice(inputs) if inputs and random.random() < 0.4 else None
        if source is None:  # many equal calls are traced once, as a repeated block
            source = self.pick()
            start = source + ".clone()" * random.choice([1, 1, 30])
        is_trained, base = source in self.trained, f"v{len(self.lines)}"
        for _ in range(8):
            trial, alias = {source: twin(values[source]).requires_grad_(is_trained)}, base
            try:
                trial[base] = eval(start, trial)
                for _ in range(random.choice([1, 1, 2, 3])):
                    alias = random_alias(random, alias, eval(alias, NAMESPACE | trial), is_trained)
                update = random.choice(UPDATES).format(base + random.choice(["a", "a", ""]))
                lines = [f"{base} = {start}", f"{base}a = {alias}", update]
                lines += [f"{name}_seen = {name}.clone()" for name in (base, f"{base}a")]
                exec("\n".join(lines), NAMESPACE | trial)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue  # eager does not take it either
            exec("\n".join(lines), dict(NAMESPACE), values)
            self.lines += lines
            for name in (f"{base}_seen", f"{base}a_seen"):
                self.define(name, [values[name]], self.grades[source])
                self.trained += [name] * is_trained
                self.observed.append(name)
            return

    def optional(self):
        x = self.pick(Grade.SAME if self.is_training else Grade.ROUNDED)
        if self.random.random() < 0.5:
            return f"{x}.clamp({self.partner(x, Grade.SAME)}, None)", moved
        absent = f"x{len(self.inputs)}"
        self.inputs[absent] = ["None"] * len(self.calls)
        self.lines.append(f"assert {absent} is None")
        return f"{x}.clamp(None, 2)", moved


def _is_large(value):
    return is_inexact(value.dtype) and bool((value.abs().nan_to_num(0, 0, 0) > 100).any())
