import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from dynabackend_codegen.ir.expr import FALSE, TRUE, less
from dynabackend_codegen.ir.index import Var, flatten, linear, unflatten


def value_of(index, point):
    def atom_value(atom):
        return point[atom] if atom in point else value_of(atom.dividend, point) // atom.divisor

    return index.offset + sum(step * atom_value(atom) for atom, step in index.terms)


small = st.integers(-12, 12)
divisors = st.integers(1, 12)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(2, 5), small), max_size=3), small, divisors, small, divisors)
def test_division_and_bounds_agree_with_python(terms, offset, first, factor, second):
    loops = [Var(extent) for extent, _ in terms]
    index = linear([(var, step) for var, (_, step) in zip(loops, terms, strict=True)], offset)
    derived = (index // first * factor + index % second) // second
    low, high = derived.bounds()
    for steps in itertools.product(*(range(var.extent) for var in loops)):
        point = dict(zip(loops, steps, strict=True))
        plain = value_of(index, point)
        expected = (plain // first * factor + plain % second) // second
        assert low <= value_of(derived, point) == expected <= high


def test_reshaping_there_and_back_leaves_no_division():
    a, b, c = sympy.symbols("a b c", integer=True, positive=True)
    shape = [a, b + 1, c]
    flat = Var(a * (b + 1) * c)
    assert flatten(unflatten(flat.index, shape), shape) is flat.index
    indices = [Var(size).index for size in shape]
    assert unflatten(flatten(indices, shape), shape) == indices


def test_conditions_fold_where_the_bounds_decide_them():
    n = sympy.Symbol("n", integer=True, positive=True)
    i = Var(n).index
    assert less(i, n) is TRUE
    assert less(i + n, n) is FALSE
    assert less(i, n - 1) not in (TRUE, FALSE)


def test_threads_that_make_and_drop_equal_nodes_get_one_object():
    var, usual = Var(9), sys.getswitchinterval()
    agrees = lambda _: all((var.index + n % 3) is (var.index + n % 3) for n in range(2000))
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(agrees, range(4)))
    finally:
        sys.setswitchinterval(usual)
    dropped = weakref.ref(var.index + 1)
    assert dropped() is None
