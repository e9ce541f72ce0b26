"""This script fits the polynomials and tables of `coefficients.py`, and rewrites that file.

python -m dynabackend_codegen.cpu.emit.math.fit
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpmath import mp  # type: ignore[import-untyped]

from dynabackend_codegen.cpu.emit.math import ranges
from dynabackend_codegen.ir.dtypes import F32, F64, DType

Real = Any  # an mpmath number
Function = Callable[[Real], Real]
_TABLE_SIZE = 1 << ranges.TABLE_BITS[F32]


def minimax(
    target: Function,
    interval: tuple[Real, Real],
    terms: int,
    dtype: DType,
    weight: Function | None = None,
) -> list[float]:
    """Return the coefficients, lowest first, with the least weighted or else relative error.

    Each is rounded to `dtype` before the higher ones are fitted again to make up for that.
    """
    low, high = map(mp.mpf, interval)
    count = 12 * terms + 20  # even, so that no node is the middle, where `target` may be 0/0
    nodes = [(low + high + (high - low) * mp.cospi((n + 0.5) / count)) / 2 for n in range(count)]
    values = np.array([target(x) for x in nodes])
    weights = np.array([weight(x) for x in nodes]) if weight else 1 / values
    columns = [weights * np.array(nodes) ** power for power in range(terms)]
    # Orthogonalised from the highest power down, so that every prefix spans the unfitted terms.
    basis: list[np.ndarray] = []
    lengths = []
    for column in reversed(columns):
        for unit in basis:
            column = column - unit * unit.dot(column)
        lengths.append(mp.sqrt(column.dot(column)))
        basis.append(column / lengths[-1])
    remainder, coefficients = values * weights, []
    for column in columns:
        shares = [unit.dot(remainder) for unit in basis]
        residual = remainder - sum(unit * share for unit, share in zip(basis, shares, strict=True))
        correction = _lawson(np.array(basis, dtype=float).T, residual.astype(float))
        coefficients.append(_round((shares[-1] + correction[-1]) / lengths.pop(), dtype))
        remainder = remainder - column * coefficients[-1]
        basis.pop()
    return coefficients


def _lawson(matrix: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the solution with the least largest error, by reweighted least squares."""
    emphasis = np.ones(len(wanted))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(matrix * root[:, None], wanted * root, rcond=None)[0]
        emphasis *= np.abs(matrix @ solution - wanted)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def _round(value: Real, dtype: DType) -> float:
    return float(dtype.convert(float(value)))


def _parts(value: Real, count: int, dtype: DType) -> list[float]:
    """Return floats of falling size that add up to `value`."""
    head = _round(value, dtype)
    return [head, *(_parts(value - head, count - 1, dtype) if count > 1 else [])]


def _most_exact(function: Function, near: Real) -> float:
    """Return a float32 close to `near` where `function` is all but a float32 itself."""
    start = _round(near, F32)
    candidates = [start + n * float(np.spacing(np.float32(start))) for n in range(-400, 400)]
    return min(candidates, key=lambda x: abs(function(x) - _round(function(x), F32)))


def _exponentials(dtype: DType) -> Iterator[tuple[str, Sequence[Any]]]:
    terms, table_terms = (6, 2) if dtype is F32 else (11, 6)
    size = 1 << ranges.TABLE_BITS[dtype]
    yield "EXP2_TABLE", [_round(mp.mpf(2) ** (mp.mpf(n) / size), dtype) for n in range(size)]
    for name, rate in (("EXP", mp.mpf(1)), ("EXP2", mp.ln2)):
        slope = lambda r: mp.expm1(rate * r) / r
        weight = lambda r: r / mp.exp(rate * r)
        reach = mp.ln2 / 2 / rate * 1.0005
        yield name, minimax(slope, (-reach, reach), terms, dtype, weight)
        near = (-reach / size, reach / size)
        yield f"{name}_NEAR_TABLE", minimax(slope, near, table_terms, dtype, weight)
    curve = lambda r: (mp.expm1(r) - r) / r**2
    yield "EXPM1", minimax(curve, (-0.347, 0.347), terms, dtype, lambda r: r)


def _logarithms(dtype: DType) -> Iterator[tuple[str, Sequence[Any]]]:
    excess = lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z
    yield "LOG", minimax(excess, (0, 0.0295), 3 if dtype is F32 else 7, dtype, lambda z: z)
    for name, value in [
        ("LN_2", mp.ln2),
        ("LOG2_E", 1 / mp.ln2),
        ("LOG10_E", 1 / mp.ln10),
        ("LOG10_2", mp.ln2 / mp.ln10),
    ]:
        yield name, _parts(+value, 2, dtype)


def _odd_series(function: Function, end: Real, terms: int, dtype: DType) -> list[float]:
    """Return P, where `function(x) = x + x**3 * P(x**2)`."""
    excess = lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z
    return minimax(excess, (0, end**2), terms, dtype, lambda z: z)


def _circular(dtype: DType) -> Iterator[tuple[str, Sequence[Any]]]:
    terms, end = (3, 0.8) if dtype is F32 else (6, 0.8)
    yield "HALF_PI", _parts(mp.pi / 2, 3, dtype)
    yield "SIN", _odd_series(mp.sin, end, terms, dtype)
    excess = lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2
    yield "COS", minimax(excess, (0, end**2), terms, dtype, lambda z: z**2)
    yield "ASIN", _odd_series(mp.asin, 0.5, 6 if dtype is F32 else 13, dtype)
    yield "SINH", _odd_series(mp.sinh, ranges.SINH_SERIES_END, 4 if dtype is F32 else 7, dtype)


def _complements(dtype: DType) -> Iterator[tuple[str, Sequence[Any]]]:
    near_terms, far_terms = (5, 9) if dtype is F32 else (10, 21)
    end, centre, even = ranges.ERFC_SERIES_END, ranges.ERFC_CENTRE[dtype], lambda _: mp.mpf(1)
    excess = lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1
    yield "ERFC_NEAR", minimax(excess, (0, end**2), near_terms, dtype, even)
    scaled = lambda x: mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1
    low, high = ((x - centre) / (x + centre) for x in (end, ranges.ERFC_SATURATION[dtype]))
    far = lambda q: scaled(centre * (1 + q) / (1 - q))
    yield "ERFC_FAR", minimax(far, (low, high), far_terms, dtype, even)


def _sigmoids(dtype: DType) -> Iterator[tuple[str, Sequence[Any]]]:
    tanh_terms, near_terms, far_terms = (5, 7, 7) if dtype is F32 else (11, 12, 18)
    yield "TANH", _odd_series(mp.tanh, ranges.TANH_SERIES_END, tanh_terms, dtype)
    end = ranges.ERF_SERIES_END
    excess = lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1
    yield "ERF_NEAR", minimax(excess, (0, end**2), near_terms, dtype, lambda z: mp.mpf(1))
    tail = lambda y: mp.erfc(y + end)
    far = (0, ranges.ERF_SATURATION[dtype] - end)
    # The floor under the weight keeps the fit tame where erf has all but reached 1.
    floor = 1e-5 if dtype is F32 else 1e-12
    exponent = lambda y: mp.log(tail(y), 2)
    yield "ERF_FAR", minimax(exponent, far, far_terms, dtype, lambda y: tail(y) + floor)


def _log_tables(name: str, base: Real) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield the reciprocals of mantissas, and their logarithms.

    The upper ones cancel against an exponent of -1, so they carry the same error as its factor.
    """
    log_two = _round(mp.log(2, base), F32)
    reciprocals, logs = [1.0], [0.0]
    for n in range(1, _TABLE_SIZE - 1):
        bias = log_two - mp.log(2, base) if n >= _TABLE_SIZE // 2 else 0
        entry = lambda reciprocal: bias - mp.log(reciprocal, base)
        reciprocals.append(_most_exact(entry, 1 / (1 + (n + 0.5) / _TABLE_SIZE)))
        logs.append(_round(entry(reciprocals[-1]), F32))
    yield f"{name}_RECIPROCALS", [*reciprocals, 0.5]
    yield f"{name}_TABLE", [*logs, log_two]
    slope = lambda r: mp.log(1 + r, base) / r
    yield f"{name}_NEAR_TABLE", minimax(slope, (-0.5 / _TABLE_SIZE, 1 / _TABLE_SIZE), 4, F32)


def _piece(function: Function, centre: float, low: float, high: float) -> list[float]:
    return minimax(lambda y: function(centre + y), (low - centre, high - centre), 5, F32)


def _tanh_pieces() -> Iterator[tuple[str, Sequence[Any]]]:
    first = int(np.float32(ranges.TANH_OFFSET).view(np.int32)) >> 20
    edge = lambda n: float(np.int32(n << 20).view(np.float32)) - ranges.TANH_OFFSET
    slope = lambda y: (mp.tanh(y) / y - 1) / y
    rows = {first: [0.0, 0.0, 1.0, *minimax(slope, (0, edge(first + 1)), 3, F32, lambda y: y)]}
    for n in range(first + 1, first + _TABLE_SIZE):
        centre = _most_exact(mp.tanh, (edge(n) + edge(n + 1)) / 2)
        rows[n] = [centre, *_piece(mp.tanh, centre, edge(n), edge(n + 1))]
    centres, *columns = zip(
        *(rows[n] for n in sorted(rows, key=lambda n: n % _TABLE_SIZE)), strict=True
    )
    yield "TANH_CENTRES", centres
    yield "TANH_PIECES", columns


def _erf_pieces() -> Iterator[tuple[str, Sequence[Any]]]:
    step = 2.0**-ranges.ERF_STEP_BITS
    excess = lambda y: mp.erf(y) / y - 1  # the first piece is added to x itself
    rows = [[0.0, *minimax(excess, (0, step / 2), 4, F32)]]
    for n in range(1, _TABLE_SIZE):
        rows.append(_piece(mp.erf, n * step, (n - 0.5) * step, (n + 0.5) * step))
    yield "ERF_PIECES", list(zip(*rows, strict=True))


def _widened() -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield the polynomials that are evaluated in float64, for float32 results."""
    slope = lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2
    yield "WIDE_LOG2", minimax(slope, (0, 0.0295), 5, F64)
    yield "WIDE_EXP2", minimax(lambda r: mp.mpf(2) ** r, (-0.5, 0.5), 7, F64)
    yield "WIDE_ATAN", _odd_series(mp.atan, 1, 9, F64)
    end, offset = ranges.LGAMMA_SERIES_END, ranges.LGAMMA_OFFSET
    deflated = lambda x: mp.loggamma(x) / ((x - 1) * (x - 2))
    near = (1 / (end + offset), 1 / (1 + offset))
    yield "LGAMMA_NEAR", minimax(lambda t: deflated(1 / t - offset), near, 11, F64)
    rest = lambda x: (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x
    yield "LGAMMA_FAR", minimax(lambda z: rest(1 / mp.sqrt(z)), (0, end**-2), 4, F64)
    yield "SINC", minimax(lambda z: mp.sincpi(mp.sqrt(z)), (0, 0.25), 6, F64)


def literal(values: Sequence[Any], dtype: DType | None, indent: str) -> str:
    if isinstance(values[0], float):
        words = ", ".join(str(np.float32(v)) if dtype is F32 else repr(v) for v in values) + ","
        inner = indent + "    "
        body = textwrap.fill(words, 100, initial_indent=inner, subsequent_indent=inner)
    else:
        body = "\n".join(f"{indent}    {literal(row, dtype, indent + '    ')}," for row in values)
    return f"(\n{body}\n{indent})"


def source() -> str:
    lines = [
        '"""`fit.py` generates these tables and polynomials. The lowest coefficient is first."""\n',
        "from dynabackend_codegen.ir.dtypes import F32, F64, DType\n",
        "# fmt: off",
    ]
    with mp.workprec(256):
        for family in (_exponentials, _logarithms, _circular, _sigmoids, _complements):
            for (name, single), (_, double) in zip(family(F32), family(F64), strict=True):
                lines.append(f"{name}: dict[DType, tuple[float, ...]] = {{")
                lines.append(f"    F32: {literal(single, F32, '    ')},")
                lines.append(f"    F64: {literal(double, F64, '    ')},\n}}")
        tables = [*_log_tables("LOG", +mp.e), *_log_tables("LOG2", 2)]
        for name, values in [*tables, *_tanh_pieces(), *_erf_pieces()]:
            lines.append(f"{name} = {literal(values, F32, '')}")
        for name, values in _widened():
            lines.append(f"{name} = {literal(values, F64, '')}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("coefficients.py").write_text(source())
