"""Kernels of every shape that fusion makes. Each is built with known sizes and with symbols."""

import functools
import math

import numpy as np

from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, DType
from dynabackend_codegen.ir.expr import Scan
from dynabackend_codegen.ir.index import Var, as_index
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.state import Reducer, reduced
from dynabackend_codegen.ir.top_k import ranked
from dynabackend_codegen.ir.traversal import Rewriter
from tests.codegen.gpu.building import Builder, dense, reduce, total

CASES = {}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 3e38, math.inf, -math.inf, math.nan]
INTEGER_PRIMITIVES = "add sub mul neg abs min max truncdiv shl shr and or xor not lt"
OUT_OF_RANGE = ir.Fault(IndexError, 'index "k" out of range')


def case(*variants):
    """Registers a case, once for each tuple of further arguments."""

    def register(function):
        for args in variants or [()]:
            labels = (
                str(getattr(arg, "value", arg) if isinstance(arg, Reducer) else arg) for arg in args
            )
            CASES["-".join([function.__name__, *labels])] = lambda b, args=args: function(b, *args)
        return function

    return register


def build(name, symbolic=False):
    builder = Builder(symbolic)
    CASES[name](builder)
    return builder


def exp(x):
    return ir.apply(prims.EXP, x)


def squared_distance(b, i, j, d, fixed_order=False):
    difference = b.input(i, d) - b.input(j, d)
    return total(d, difference * difference, fixed_order), difference


@case((5000,), (1,), (0,))
def pointwise(b, n):
    (i,) = b.loops(n)
    x, y = b.input(i), b.input(i)
    b.output(x * y + 0.1, i)
    b.output(ir.apply(prims.SQRT, abs(x)) / y * b.argument(0.1).to(F32), i)
    b.tolerance = 0


@case((40, 768), (37, 49), (300, 3))
def bias(b, rows, columns):
    i, j = b.loops(rows, columns)
    b.output(b.input(i, j) + b.input(j) * b.input(i), i, j)
    b.tolerance = 0


@case()
def outer_product(b):
    i, j = b.loops(64, 512)
    b.output(exp(b.input(i)) * b.input(j), i, j)


@case()
def transposed(b):
    i, j = b.loops(80, 96)
    b.output(b.input(i, j) + b.input(j, i), i, j)
    b.tolerance = 0


@case()
def concatenation(b):
    i, j = b.loops(9, 128)
    split = b.size(48)
    is_left = ir.less(j.index, split)
    left = ir.load(b.buffer(9 * 48), i.index * split + j.index, is_left)
    right = ir.load(b.buffer(9 * 80), i.index * (j.extent - split) + j.index - split, ~is_left)
    b.output(ir.where(is_left, left, right), i, j)
    b.tolerance = 0


@case()
def index_arithmetic(b):
    (i,) = b.loops(100)
    shift = b.size(37)
    b.output(ir.load(b.buffer(100), (i.index - shift) % i.extent), i)
    b.output(ir.load(b.buffer(100), i.extent - 1 - i.index), i)
    b.output(ir.position((i.index - shift) // 7), i)
    b.output(ir.less(shift, i.index), i)
    b.tolerance = 0


@case((F32,), (F64,))
def float_primitives(b, dtype):
    i, j = b.loops(len(SPECIAL), len(SPECIAL))
    x, y = (b.input(var, dtype=dtype, values=SPECIAL) for var in (i, j))
    integral = {"truncdiv", "shl", "shr", "and", "or", "xor", "not"}
    for name, prim in prims.PRIMS.items():
        if name not in integral | {"select", "cast", "bitcast", "min", "max", "rough_tanh"}:
            b.output(ir.apply(prim, *(x, y, x)[: prim.arity]), i, j)
    for prim in (prims.MIN, prims.MAX):
        b.output(ir.apply(prim, x, 0.7), i, j)
    for constant in (-0.0, 0.1, 1e-40, 1e300, math.nan, dtype.largest_finite):
        b.output(ir.where(x < constant, y * constant, constant), i, j)
    b.output(ir.bitcast(x, I32 if dtype is F32 else I64), i, j)
    b.tolerance = 0


@case((U8,), (I8,), (I32,), (I64,))
def integer_primitives(b, dtype):
    (i,) = b.loops(6)
    x = b.input(i, dtype=dtype, values=[0, 1, -7, 100, dtype.lowest, dtype.highest])
    y = b.input(i, dtype=dtype, values=[1, 2, 3, 4, 5, 7])
    for name in INTEGER_PRIMITIVES.split():
        prim = prims.PRIMS[name]
        b.output(ir.apply(prim, *(x, y)[: prim.arity]), i)
        if prim.arity == 2:
            b.output(ir.apply(prim, dtype.highest, y), i)
            b.output(ir.apply(prim, x, 3), i)
    b.output(ir.where(x < y, ir.const(1, dtype), 2), i)
    b.tolerance = 0


@case()
def bool_primitives(b):
    (i,) = b.loops(4)
    x, y = (b.input(i, dtype=BOOL, values=v) for v in ([0, 0, 1, 1], [0, 1, 0, 1]))
    for name in ["min", "max", "and", "or", "xor", "not", "lt", "le", "eq", "ne"]:
        prim = prims.PRIMS[name]
        b.output(ir.apply(prim, *(x, y)[: prim.arity]), i)
    b.output(ir.TRUE, i)
    b.tolerance = 0


@case()
def casts(b):
    (i,) = b.loops(300)
    for source in DType:
        x = b.input(i, dtype=source, values=lambda n: b.random.uniform(0, 127, n))
        for target in DType:
            b.output(x.to(target), i)
    wide = b.input(i, dtype=I64, values=lambda n: b.random.integers(-60000, 60000, n))
    for half in (F16, BF16):
        b.output(wide.to(half).to(F32) * 3, i)
        b.output(ir.where(wide < 0, wide.to(half), -0.3), i)
    b.tolerance = 0


@case((12, 1000), (3, 20000), (1, 150000), (200, 4), (0, 5), (5, 0))
def softmax(b, rows, columns):
    i, j = b.loops(rows, columns)
    x = b.input(i, j)
    power = exp(x - reduce(reducers.MAX, j, x))
    b.output(power / total(j, power), i, j)
    b.nest(i)


@case((6, 100), (4, 20000), (2, 150000))
def logsumexp(b, rows, columns):
    def logits(length):
        values = 30 * b.random.standard_normal((rows, columns))
        values[0, : columns - 5] = -math.inf
        values[1] = -math.inf
        values[2:3, 7], values[3:4, 9] = math.inf, math.nan
        return values.reshape(length)

    i, j = b.loops(rows, columns)
    x = b.input(i, j, values=logits)
    powers = reduce(reducers.EXP_SUM, j, x, ir.const(1, F32))
    b.output(ir.apply(prims.LOG, powers) + reduce(reducers.RUNNING_MAX, j, x), i)
    b.nest(i)


@case((F32, 768), (BF16, 1024), (F64, 9000))
def layer_norm(b, dtype, columns):
    i, j = b.loops(10, columns)
    wide = F32 if dtype.is_half else dtype
    x, residual, weight = (b.input(*v, dtype=dtype).to(wide) for v in ((i, j), (i, j), (j,)))
    x = x + residual
    mean = total(j, x) / columns
    deviation = ir.apply(prims.SQRT, reduce(reducers.DOT, j, x - mean, x - mean) / columns)
    b.output(((x - mean) / deviation * weight).to(dtype), i, j)
    b.output(x, i, j)
    b.output(mean, i)
    b.nest(i)
    b.tolerance = 4e-3 if dtype.is_half else b.tolerance


@case((100, 256), (5, 7), (3, 20000), (0, 40))
def rows_and_columns(b, rows, columns):
    i, j = b.loops(rows, columns)
    x, g = b.input(i, j), b.input(i, j)
    b.output(g - x * total(j, x * g), i, j)
    b.output(total(i, x * g) * 2, j)
    b.output(total((i, j), g * g))
    b.nest(i)


@case((60, 300), (4200, 64))
def column_variance(b, rows, columns):
    i, j = b.loops(rows, columns)
    x = b.input(i, j)
    mean = total(i, x) / rows
    b.output(mean, j)
    b.output(total(i, (x - mean) * (x - mean)), j)
    b.nest(j)


@case((30, 50), (300, 400))
def double_centring(b, rows, columns):
    i, j = b.loops(rows, columns)
    x = b.input(i, j)
    b.update(x, x - total(j, x) - total(i, x) + reduce(reducers.MAX, (i, j), x), i, j)
    b.nest(i)


@case((70,), (12000,), (40000,))
def every_reducer(b, length):
    i, j = b.loops(2, length)
    x = b.input(i, j, values=lambda n: b.random.integers(-50, 50, n))
    with_nan = ir.where(x.eq(7) & ir.less(0, i.index), math.nan, x)
    small, flag = b.input(i, j, dtype=I8), b.input(i, j, dtype=BOOL)
    for kind in (reducers.MAX, reducers.MIN):
        for value in (with_nan, small, flag):
            b.output(reduce(kind, j, value), i)
    for kind in (reducers.ARGMAX, reducers.ARGMIN):
        b.output(reduce(kind, j, with_nan, ir.position(j.index)), i)
        b.output(reduce(kind, j, flag, ir.position(j.index) * 3), i)
    b.output(reduce(reducers.PROD, j, small | 1), i)
    b.output(reduce(reducers.DOT, j, small.to(I64), x.to(I64)), i)
    b.output(reduce(reducers.RUNNING_MAX, j, with_nan), i)
    b.output(total(j, ir.const(2, F32)) + total((), b.input(i)), i)
    b.nest(i)
    b.tolerance = 0


@case((300, 400), (7, 9))
def full_reduction(b, rows, columns):
    i, j = b.loops(rows, columns)
    x = b.input(j, i)
    b.output(total((i, j), abs(x) * abs(b.input(i))))
    b.output(reduce(reducers.ARGMAX, (i, j), x, ir.position(dense((i, j)))))


@case()
def mean_of_row_results(b):
    i, j = b.loops(40, 3000)
    b.output(total(i, reduce(reducers.RUNNING_MAX, j, b.input(i, j))))


@case((3, 4), (5, 3), (20, 32))
def gaussian_product(b, features, channels):
    i, j, d, c = b.loops(70, 90, features, channels)
    distance, _ = squared_distance(b, i, j, d)
    b.output(reduce(reducers.DOT, j, exp(-distance / features), b.input(j, c)), i, c)
    b.nest(i)


@case()
def many_features(b):
    i, j, d = b.loops(70, 300, 12)
    b.output(reduce(reducers.MIN, j, squared_distance(b, i, j, d)[0]), i)
    b.nest(i)


@case()
def forces(b):
    i, j, d = b.loops(100, 100, 3)
    distance, difference = squared_distance(b, i, j, d)
    b.output(total(j, difference / (distance + 0.1)), i, d)
    b.nest(i)


@case()
def pairwise_mean(b):
    i, j, d = b.loops(300, 250, 2)
    b.output(total((i, j), exp(-squared_distance(b, i, j, d)[0])))


@case()
def nearest_neighbours(b):
    i, j, d = b.loops(130, 150, 3)
    distance, _ = squared_distance(b, i, j, d, fixed_order=True)
    b.output(reduce(reducers.ARGMIN, j, distance, ir.position(j.index)), i)
    b.output(reduce(reducers.MIN, i, distance), j)
    b.nest(i)


@case((F32, False), (F32, True), (BF16, False))
def attention(b, dtype, allow_tf32):
    h, i, j, d, c = b.loops(2, 40, 100, 64, 24)
    q, k, v = (b.input(h, *over, dtype=dtype).to(F32) for over in ((i, d), (j, d), (j, c)))
    score = reduce(reducers.DOT, d, q, k) * 0.125
    weighted, weights = (reduce(reducers.EXP_SUM, j, score, w) for w in (v, ir.const(1, F32)))
    b.output(weighted / weights, h, i, c)
    b.nest(h, i)
    b.options["allow_tf32"] = allow_tf32
    if allow_tf32:  # the reference keeps all the bits of its factors, and tf32 keeps 11
        b.tolerance = 2**-10


@case(("window", False), ("window", True), ("stored", False), ("none", False))
def masked_softmax(b, mask, is_split):
    """Programs skip some blocks, mask those at both edges, and mask none between."""
    i, j = b.loops(40 if is_split else 20, 203)
    hidden = ir.FALSE
    if mask == "window":
        hidden = ir.less(j.index, i.index * 2 + 20) | ir.less(i.index + 150, j.index)
    elif mask == "stored":  # some rows have a hole, and one has nothing
        rows, columns = np.mgrid[:20, :203]
        is_hole = (rows == 9) & (columns == 70) | (rows == 19)
        hidden = b.input(i, j, dtype=BOOL, values=(columns < 20 + rows) | (columns > 170) | is_hole)
    logit = ir.where(hidden, -math.inf, (b.input(i) * b.input(j)).to(BF16)).to(F32)
    rows = [i]
    if mask == "stored":  # searching it pays only if it serves many heads
        rows.insert(0, *b.loops(64))
        logit += b.input(rows[0])
    b.output(reduce(reducers.EXP_SUM, j, logit, ir.const(1, F32)), *rows)
    b.nest(*rows)
    config = {"block.i": 4, "block.j": 16, "skip": True, "interior": True, "parts.j": 2}
    config["split_reduction.exp_sum_j"] = is_split
    b.options["policy"] = lambda name, default, _: (
        default
        if name.startswith(("saved", "partial_m"))
        else config.get(name.split(".", 1)[1], default)
    )


@case((1100, 70, False), (1030, 300, True))
def soft_minimum(b, rows, columns, is_split):
    i, j, d, c = *b.loops(rows, columns), Var(2, "d"), Var(2, "c")
    logit = (b.input(j) - squared_distance(b, i, j, d)[0]) * 3
    b.output(reduce(reducers.EXP_SUM, j, logit, b.input(j, c)), i, c)
    b.output(reduce(reducers.RUNNING_MAX, j, logit), i)
    b.nest(i)
    b.options["policy"] = lambda name, default, legal: (
        is_split and True in legal()
        if "split_" in name
        else min(default, 2)
        if "parts" in name
        else default
    )


@case()
def inverse_cube_of_root(b):
    """It is scaled to the size of 1 by the exact power, so that the tolerance is 2 ULP."""
    (i,) = b.loops(4000)
    x = b.input(i, values=lambda n: 2 ** b.random.uniform(-84, 83, n))
    power = ir.apply(prims.POW, x, -1.5).to(F64) / ir.apply(prims.POW, x.to(F64), -1.5)
    b.output(power, i)
    b.nest(i)
    (j,) = b.loops(len(SPECIAL) + 4)
    x = b.input(j, values=[*SPECIAL, -1e-40, 1e-38, 1e-30, 1e36])
    special = ir.apply(prims.POW, x, -1.5)
    b.output(ir.where(abs(special) < math.inf, special.ne(0).to(F32), special), j)
    b.tolerance = 2**-22


@case()
def delta_rule(b):
    h, k, v = b.loops(3, 128, 128)
    state, key = b.input(h, k, v), b.input(h, k)
    decayed = state * b.input(h)
    updated = decayed + key * (b.input(h, v) - reduce(reducers.DOT, k, decayed, key))
    b.update(state, updated, h, k, v)
    b.output(reduce(reducers.DOT, k, updated, b.input(h, k)), h, v)
    b.nest(h, v)


@case((100,), (20000,))
def swap_in_place(b, columns):
    i, j = b.loops(3, columns)
    x, y = b.input(i, j), b.input(i, j)
    b.update(x, y, i, j)
    b.update(y, x / total(j, abs(x + y)), i, j)
    b.nest(i)


@case((9,), (10,))
def gather(b, largest):
    i, j = b.loops(21, 48)
    row = b.input(i, dtype=I64, values=lambda n: np.arange(n) % (largest + 1))
    is_valid = row < 10
    row = ir.check(ir.where(is_valid, row, 0), is_valid, OUT_OF_RANGE)
    b.output(ir.load(b.buffer(480), row.as_index(b.size(10)) * j.extent + j.index), i, j)
    b.tolerance = 0


@case((F32,), (I64,), (BF16,), (I8,), (BOOL,))
def scatter_add(b, dtype):
    k, i, j = b.loops(10 * 24, 50, 24)
    target = b.output(b.input(k, dtype=dtype), k)
    b.nest()
    row = b.input(i, dtype=I64, values=lambda n: b.random.integers(0, 9, n)).as_index(10)
    b.store(target, row * j.extent + j.index, b.input(i, j, dtype=dtype), (i, j), StoreMode.ADD)
    b.nest()
    b.store(target, as_index(5), b.input(dtype=dtype), (i,), StoreMode.ADD)
    b.tolerance = 4e-3 if dtype.is_half else b.tolerance


@case()
def scatter(b):
    k, i = b.loops(90, 40)
    target = b.output(ir.const(0, F32), k)
    b.nest()
    place = b.input(i, dtype=I64, values=lambda n: b.random.permutation(90)[:n])
    b.store(target, place.as_index(k.extent), b.input(i), (i,), StoreMode.LAST_WINS)
    b.tolerance = 0


@case((5, 100), (2, 20000))
def scans(b, rows, columns):
    i, j = b.loops(rows, columns)
    x = b.input(i, j)
    b.output(Scan(reducers.SUM, j, x), i, j)
    b.output(Scan(reducers.MAX, j, x) - Scan(reducers.MIN, j, x), i, j)
    b.output(Scan(reducers.PROD, j, b.input(i, j, dtype=I8) | 1), i, j)
    b.output(Scan(reducers.SUM, i, Scan(reducers.SUM, j, x)), i, j)
    b.output(reduce(reducers.MAX, j, Scan(reducers.SUM, j, x)), i)
    b.nest(i)


@case()
def wide_product(b):
    """The gradient of a loss over `x @ y.T`, with more features than registers hold."""
    i, j, d = b.loops(24, 20, 260)
    x, y = (
        b.input(var, d, dtype=BF16, values=lambda n: b.random.integers(-2, 3, n)).to(F32)
        for var in (i, j)
    )
    weights = (reduce(reducers.DOT, d, x, y, fixed_order=True) + ir.position(i.index).to(F32)).to(
        BF16
    )
    b.output(reduce(reducers.DOT, j, weights.to(F32), y), i, d)
    b.nest(i)
    b.tolerance = 0


@case((F32, 5, 300), (I64, 3, 2100), (F32, 4, 40))
def top_k(b, dtype, k, length):
    """With many ties, NaNs, and the least integer, which also marks an empty slot."""
    i, j = b.loops(3, length)
    x = b.input(i, j, dtype=dtype, values=lambda n: b.random.integers(-20, 20, n))
    x = ir.where(x.eq(7) | ir.less(i.index, 1), math.nan if dtype.is_float else dtype.lowest, x)
    for largest in (True, False):
        results = reduced(ranked(k, largest, dtype), [j], x, ir.position(j.index).to(I32))
        for value in (value for result in results for value in result.elements):
            b.output(value, i)
    b.nest(i)
    b.options["policy"] = lambda name, preferred, legal: (
        min(preferred, 512)
        if ".block." in name
        else preferred or (True in legal() and "split" in name)
    )
    b.tolerance = 0


@case((40,), (150,))
def fixed_order_sums_agree_in_lanes(b, length):
    """One sum with its terms as an axis of the tiles, and one at a time. Every row finds itself."""
    i, j, d = b.loops(40, 50, length)
    x, y = b.input(i, d), b.input(j, d)
    distance = total(d, abs(x - y), fixed_order=True)
    first = Rewriter({j: as_index(0)}).expr(distance)
    saved = b.output(first, i)
    b.nest(i)
    b.output(total(j, distance.eq(ir.load(saved, i.index)).to(I64)), i)
    b.nest(i)


@case((3,), (40,))
def fixed_order_sums_agree(b, features):
    """The same sum in nests that are tiled differently. The last output counts disagreements."""
    i, j, d = b.loops(20, 70, features)
    distance, _ = squared_distance(b, i, j, d, fixed_order=True)
    nearest = b.output(reduce(reducers.MIN, j, distance), i)
    b.nest(i)
    hits = distance.eq(ir.load(nearest, i.index)).to(I64)
    b.output(total((j, i), hits))


def blocks_up_to(largest):
    """Returns a policy of small tiles, so that short loops take several steps."""

    def policy(name, default, legal):
        if "block" not in name.split(".") or default <= largest:
            return default
        return max((block for block in legal() if block <= largest), default=default)

    return policy


def random_case(b):
    """A random nest: nested reductions, shadowed variables, stores over any of them."""
    random = b.random
    pick = lambda options: options[random.integers(len(options))]
    variables = b.loops(
        *random.permutation([pick([2, 3, 10]), pick([3, 9, 12]), pick([9, 17, 40])]).tolist()
    )
    subset = lambda pool, p: [pool[k] for k in random.permutation(len(pool)) if random.random() < p]
    # Small integers, held as floats, add up exactly in any order.
    leaf = functools.partial(b.input, dtype=F64, values=lambda n: random.integers(-3, 4, n))
    main = leaf(*variables)
    pool = [main, *(leaf(*subset(variables, 0.6)) for _ in range(3))]
    for _ in range(random.integers(2, 8)):
        x, y, over = pick(pool[-3:]), pick(pool), subset(variables, 0.4)
        kind = pick([reducers.SUM, reducers.MAX, reducers.DOT, reducers.ARGMIN, Scan, None, None])
        if kind is None:
            value = x + y
        elif kind is Scan:
            value = Scan(pick([reducers.SUM, reducers.MIN]), pick(variables), x)
        else:
            second = {reducers.DOT: [y], reducers.ARGMIN: [ir.position(dense(over))]}.get(kind, [])
            value = reduce(kind, over, x, *second, fixed_order=bool(random.random() < 0.1)).to(F64)
        pool.append(ir.apply(prims.FMOD, value, 11.0) if random.random() < 0.7 else value)
    for value in (pool[-1], *subset(pool[4:-1], 0.4)):
        b.output(
            value, *(v for v in subset(variables, 1) if v in value.free or random.random() < 0.2)
        )
    if random.random() < 0.4:
        b.update(main, pool[-1] + main, *variables)
    b.nest(*subset(variables, 0.4))
    b.options["policy"] = blocks_up_to(pick([1 << 20, 16, 4, 2]))
    b.tolerance = 1e-13
