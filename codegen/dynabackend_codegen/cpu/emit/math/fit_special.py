"""This script prints the series that the lowerings of digamma and the Bessel functions evaluate.

python -m dynabackend_codegen.cpu.emit.math.fit_special > dynabackend/ops/pointwise/series.py

They are truncated Chebyshev series, which are all but minimax and choose their own lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from mpmath import mp  # type: ignore[import-untyped]

from dynabackend_codegen.cpu.emit.math.fit import Function, Real, literal
from dynabackend_codegen.ir.dtypes import F32, F64, DType

_TOLERANCE = {F32: 2.5e-8, F64: 1.5e-17}
_NODES = 48
_HEADER = '''\
"""`dynabackend_codegen.cpu.emit.math.fit_special` generates these series for `special.py`.

Each is evaluated in float64, and has as many terms as results of the given type need. A row is a
centre, and then the coefficients, lowest first, of a polynomial in the distance from that centre.
"""

from dynabackend_codegen.ir.dtypes import F32, F64, DType

# fmt: off
SERIES: dict[str, dict[DType, tuple[float, ...]]] = {'''

Fit = tuple[str, dict[DType, list[float]]]


def _series(function: Function, low: Real, high: Real, centre: float) -> dict[DType, list[float]]:
    middle, reach = mp.mpf(low + high) / 2, mp.mpf(high - low) / 2
    angles = [mp.mpf(2 * n + 1) / (2 * _NODES) for n in range(_NODES)]
    values = [function(middle + reach * mp.cospi(angle)) for angle in angles]
    terms = [2 * mp.fdot(values, [mp.cospi(n * a) for a in angles]) / _NODES for n in range(_NODES)]
    terms[0] /= 2
    size = mp.fsum(values, absolute=True) / _NODES
    rows = {}
    for dtype, tolerance in _TOLERANCE.items():
        is_enough = lambda n: mp.fsum(terms[n:], absolute=True) < tolerance * size
        count = next(filter(is_enough, range(2, _NODES)))
        powers = np.polynomial.Polynomial(np.polynomial.chebyshev.cheb2poly(terms[:count]))
        shifted = powers(np.polynomial.Polynomial([(centre - middle) / reach, 1 / reach]))
        rows[dtype] = [centre, *map(float, shifted.coef)]
    return rows


def _in_square(name: str, function: Function, end: float) -> Fit:
    return name, _series(lambda z: function(mp.sqrt(z)), 0, end**2, 0.0)


def _in_share(name: str, function: Function, pole: int, edges: Sequence[Real]) -> Iterator[Fit]:
    """Fit `function(x)` between each two edges as a polynomial in `x / (x + pole)`."""
    shares = [1 - pole / mp.mpf(x + pole) for x in edges]
    for n, (low, high) in enumerate(itertools.pairwise(shares)):
        centre = float(mp.nint((low + high) * 32) / 64)
        rows = _series(lambda u: function(pole * u / (1 - u)), low, high, centre)
        yield name + ("_far" if n else ""), rows


def _bessel(n: int) -> Iterator[Fit]:
    i, j, k, y = (lambda x, f=f: f(n, x) for f in (mp.besseli, mp.besselj, mp.besselk, mp.bessely))
    flat_i = lambda x: i(x) * mp.exp(-x) * mp.sqrt(x + 1) * (1 + 1 / x) ** n
    yield from _in_share(f"i{n}", flat_i, 4, (0, 8, mp.inf))
    yield from _in_share(f"k{n}", lambda x: k(x) * mp.exp(x) * mp.sqrt(x), 1, (1, mp.inf))
    yield _in_square(f"i{n}_near", lambda x: i(x) / x**n, 1)
    yield _in_square(f"k{n}_near", lambda x: (k(x) + (-1) ** n * mp.log(x) * i(x)) * x**n, 1)
    hankel = lambda x: mp.hankel1(n, x) * mp.expj(-x) * mp.sqrt(x)
    yield from _in_share(f"h{n}_real", lambda x: hankel(x).real, 2, (2, mp.inf))
    yield from _in_share(f"h{n}_imag", lambda x: hankel(x).imag, 2, (2, mp.inf))
    yield _in_square(f"j{n}_near", lambda x: j(x) / x**n, 2)
    yield _in_square(f"y{n}_near", lambda x: (y(x) - 2 / mp.pi * mp.log(x) * j(x)) * x**n, 2)


def _digamma() -> Iterator[Fit]:
    root = mp.findroot(mp.digamma, 1.5)
    excess = lambda x: (mp.digamma(x) - mp.log1p((x - root) / 4)) * x / (x - root)
    yield from _in_share("digamma", excess, 2, (0, mp.inf))
    yield _in_square("cot", lambda r: mp.pi * r * mp.cot(mp.pi * r) / (0.25 - r * r), 0.5)


def source() -> str:
    lines = [_HEADER]
    with mp.workprec(128):
        for name, rows in [*_digamma(), *_bessel(0), *_bessel(1)]:
            single, double = (literal(rows[dtype], F64, "    ") for dtype in (F32, F64))
            lines.append(f'    "{name}": {{F32: {single}, F64: {double}}},')
    return "\n".join([*lines, "}"])


if __name__ == "__main__":
    print(source())
