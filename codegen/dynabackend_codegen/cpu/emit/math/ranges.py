"""Where each approximation applies: what the expansions and the fitter must agree on."""

from dynabackend_codegen.ir.dtypes import F32, F64

TABLE_BITS = {F32: 5, F64: 4}  # two 512-bit registers hold a table, which one permute indexes

TANH_SERIES_END = 0.625
ERF_SERIES_END = 1.0
ERF_SATURATION = {F32: 4.0, F64: 6.0}  # erf rounds to 1 here

# The pieces of tanh are the eighths of each binade of `|x| + TANH_OFFSET`, so they widen with x.
TANH_OFFSET = 0.625
TANH_LAST = 9.25
# The pieces of erf are centred on the multiples of `2 ** -ERF_STEP_BITS`.
ERF_STEP_BITS = 3
ERF_LAST = 3.9296875
