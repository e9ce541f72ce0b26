"""The expansions and the fitter agree here on where each approximation applies."""

from dynabackend_codegen.ir.dtypes import F32, F64

TABLE_BITS = {F32: 5, F64: 4}  # two 512-bit registers hold a table, which one permute indexes

TANH_SERIES_END = 0.625
ERF_SERIES_END = 1.0
ERF_SATURATION = {F32: 4.0, F64: 6.0}  # erf rounds to 1 here
ERFC_SERIES_END = 0.5
ERFC_SATURATION = {F32: 10.25, F64: 27.5}  # erfc rounds to 0 here
ERFC_CENTRE = {F32: 2.0, F64: 4.0}  # its tail is a polynomial in (x - centre) / (x + centre)
SINH_SERIES_END = 1.25
LGAMMA_SERIES_END = 4.0
LGAMMA_OFFSET = 2.0  # until then, it has a polynomial in 1 / (x + offset)

# The pieces of tanh are the eighths of each binade of `|x| + TANH_OFFSET`, so they widen with x.
TANH_OFFSET = 0.625
TANH_LAST = 9.25
# The pieces of erf are centred on the multiples of `2 ** -ERF_STEP_BITS`.
ERF_STEP_BITS = 3
ERF_LAST = 3.9296875
