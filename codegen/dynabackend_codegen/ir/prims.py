"""The primitive operations that every target implements.

Operands have one dtype, which is never a half type. Integers wrap. No primitive traps: the
lowering keeps divisors and shift counts in range.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Prim:
    name: str
    arity: int
    cost: float = 1.0  # in vector additions, roughly
    compares: bool = False  # the result is bool
    is_math: bool = False  # a C99 function of this name, on floats, within a stated ULP bound

    def __repr__(self) -> str:
        return self.name


PRIMS: dict[str, Prim] = {}


def _define(name: str, arity: int, cost: float = 1.0, **traits: bool) -> Prim:
    PRIMS[name] = Prim(name, arity, cost, **traits)
    return PRIMS[name]


def _math(name: str, cost: float, arity: int = 1) -> Prim:
    return _define(name, arity, cost, is_math=True)


# Integers and floats. MIN and MAX pass NaN on, and take bools too.
ADD = _define("add", 2)
SUB = _define("sub", 2)
MUL = _define("mul", 2)
NEG = _define("neg", 1)
ABS = _define("abs", 1)
MIN = _define("min", 2, 2)
MAX = _define("max", 2, 2)

# Floats, correctly rounded.
DIV = _define("div", 2, 6)
SQRT = _define("sqrt", 1, 8)
FMA = _define("fma", 3)
FLOOR = _define("floor", 1)
CEIL = _define("ceil", 1)
TRUNC = _define("trunc", 1)
ROUND = _define("round", 1)  # halves go to the even neighbour
COPYSIGN = _define("copysign", 2)

# Integers. Division rounds towards zero; the divisor is not 0, nor -1 under the lowest dividend.
TRUNCDIV = _define("truncdiv", 2, 40)
SHL = _define("shl", 2)
SHR = _define("shr", 2)  # arithmetic for signed types

# Integers and bools.
AND = _define("and", 2)
OR = _define("or", 2)
XOR = _define("xor", 2)
NOT = _define("not", 1)

# Any type. Of these only NE is true for NaN.
LT = _define("lt", 2, compares=True)
LE = _define("le", 2, compares=True)
EQ = _define("eq", 2, compares=True)
NE = _define("ne", 2, compares=True)

# These three take half types too.
SELECT = _define("select", 3)  # (condition, if true, if false)
CAST = _define("cast", 1)  # as C++ does; to a half type by way of float32; to bool as `x != 0`
BITCAST = _define("bitcast", 1, 0)  # between F32 and I32, or F64 and I64

EXP = _math("exp", 10)
EXP2 = _math("exp2", 8)
EXPM1 = _math("expm1", 23)
LOG = _math("log", 11)
LOG2 = _math("log2", 11)
LOG10 = _math("log10", 28)
LOG1P = _math("log1p", 30)
SIN = _math("sin", 30)
COS = _math("cos", 30)
TAN = _math("tan", 80)
ASIN = _math("asin", 90)
ACOS = _math("acos", 90)
ATAN = _math("atan", 65)
SINH = _math("sinh", 100)
COSH = _math("cosh", 55)
TANH = _math("tanh", 16)
ASINH = _math("asinh", 180)
ACOSH = _math("acosh", 170)
ATANH = _math("atanh", 130)
ERF = _math("erf", 15)
ERFC = _math("erfc", 400)
LGAMMA = _math("lgamma", 1000)
POW = _math("pow", 120, arity=2)
ATAN2 = _math("atan2", 70, arity=2)
HYPOT = _math("hypot", 35, arity=2)
FMOD = _math("fmod", 450, arity=2)
NEXTAFTER = _math("nextafter", 250, arity=2)
