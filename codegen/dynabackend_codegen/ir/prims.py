"""Every target implements these primitive operations.

Operands have one dtype, which is never a half type. Integers wrap. No primitive traps: the
lowering keeps divisors and shift counts in range.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Prim:
    name: str
    arity: int
    cost: float = 1.0  # in vector additions, roughly
    symbol: str = ""  # it is printed between its operands, if it has one
    compares: bool = False  # the result is bool
    is_math: bool = False  # a C99 function of this name, on floats, within a stated ULP bound

    def __repr__(self) -> str:
        return self.name


PRIMS: dict[str, Prim] = {}


def _define(name: str, arity: int, cost: float = 1.0, **traits: Any) -> Prim:
    PRIMS[name] = Prim(name, arity, cost, **traits)
    return PRIMS[name]


def _math(name: str, cost: float, arity: int = 1) -> Prim:
    return _define(name, arity, cost, is_math=True)


# Integers and floats. MIN and MAX pass NaN on, and take bools too.
ADD = _define("add", 2, symbol="+")
SUB = _define("sub", 2, symbol="-")
MUL = _define("mul", 2, symbol="*")
NEG = _define("neg", 1)
ABS = _define("abs", 1)
MIN = _define("min", 2, 2)
MAX = _define("max", 2, 2)

# Floats, correctly rounded.
DIV = _define("div", 2, 6, symbol="/")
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
AND = _define("and", 2, symbol="&")
OR = _define("or", 2, symbol="|")
XOR = _define("xor", 2, symbol="^")
NOT = _define("not", 1)

# Any type. Of these only NE is true for NaN.
LT = _define("lt", 2, symbol="<", compares=True)
LE = _define("le", 2, symbol="<=", compares=True)
EQ = _define("eq", 2, symbol="==", compares=True)
NE = _define("ne", 2, symbol="!=", compares=True)

# These three take half types too.
SELECT = _define("select", 3)  # (condition, if true, if false)
CAST = _define("cast", 1)  # as C++ does; to a half type by way of float32; to bool as `x != 0`
BITCAST = _define("bitcast", 1, 0)  # between F32 and I32, or F64 and I64

# These costs are the times of float32 on an AMD Zen 3, with that of `exp` taken as 10.
EXP = _math("exp", 10)
EXP2 = _math("exp2", 9)
EXPM1 = _math("expm1", 18)
LOG = _math("log", 18)
LOG2 = _math("log2", 18)
LOG10 = _math("log10", 19)
LOG1P = _math("log1p", 20)
SIN = _math("sin", 22)
COS = _math("cos", 22)
TAN = _math("tan", 35)
ASIN = _math("asin", 17)
ACOS = _math("acos", 20)
ATAN = _math("atan", 37)
SINH = _math("sinh", 19)
COSH = _math("cosh", 13)
TANH = _math("tanh", 20)
ASINH = _math("asinh", 105)
ACOSH = _math("acosh", 94)
ATANH = _math("atanh", 31)
ERF = _math("erf", 23)
ERFC = _math("erfc", 49)
LGAMMA = _math("lgamma", 120)
POW = _math("pow", 78, arity=2)
ATAN2 = _math("atan2", 47, arity=2)
HYPOT = _math("hypot", 24, arity=2)
FMOD = _math("fmod", 11, arity=2)
NEXTAFTER = _math("nextafter", 7, arity=2)
ROUGH_TANH = _define("rough_tanh", 1, 4)  # its relative error may reach 2 ** -11
