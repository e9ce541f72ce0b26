"""The small Triton functions that kernels call. A module gets the text of those that it uses."""

from __future__ import annotations

import re

_EXTREME = """
@triton.jit
def {name}(a, b):
    return tl.{name}(a, b, propagate_nan=tl.PropagateNan.ALL)
"""

_POSITION_OF_EXTREME = '''
@triton.jit
def {name}(a, a_at, b, b_at):
    """NaN wins, and of equal values the one at the earlier position."""
    a_is_nan, b_is_nan = a != a, b != b
    is_tie = (a == b) | (a_is_nan & b_is_nan)
    a_wins = tl.where(is_tie, a_at < b_at, (a {beats} b) | a_is_nan)
    return tl.where(a_wins, a, b), tl.where(a_wins, a_at, b_at)
'''

_MULTIPLY = """
@triton.jit
def multiply(a, b):
    return a * b
"""

_FLOOR_DIVIDE = '''
@triton.jit
def floor_divide(a, positive):
    """Triton's `//` rounds towards zero."""
    return (a - tl.where(a < 0, positive - 1, 0)) // positive
'''

_ROUND_TO_TF32 = '''
@triton.jit
def round_to_tf32(a):
    """Tensor cores would drop the last 13 bits, which makes every product too small."""
    nearest = (a.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tl.abs(a) < 3.4e38, nearest.to(tl.float32, bitcast=True), a)
'''

_INVERSE_CUBE_OF_ROOT = '''
@triton.jit
def inverse_cube_of_root(a, root, MAY_BE_NEGATIVE: tl.constexpr):
    """Compute `a ** -1.5` within 2 ULP, with a Newton step on the reciprocal root `root`."""
    square = root * root
    cube = square * tl.fma(root, tl.fma(-a, square, 1.0) * 1.5, root)
    cube = tl.where(cube >= 0, cube, square)
    if MAY_BE_NEGATIVE:
        cube = tl.where(a < 0, tl.where(a == float("-inf"), 0.0, float("nan")), cube)
    return cube
'''

# PTX for single instructions that Triton has no function for. `emulation.py` has each of them.
ROUND_TO_BFLOAT16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
FLUSHING_EXP2 = "ex2.approx.ftz.f32 $0, $1;"
ROUGH_TANH = "tanh.approx.f32 $0, $1;"
FLUSHING_RSQRT = "rsqrt.approx.ftz.f32 $0, $1;"

_INSTRUCTION = '''
@triton.jit
def {name}(a):
    """{purpose}"""
    return tl.inline_asm_elementwise(
        "{ptx}", "=r,r", [a], tl.float32, is_pure=True, pack=1
    )
'''

HELPERS = {
    "minimum": _EXTREME.format(name="minimum"),
    "maximum": _EXTREME.format(name="maximum"),
    "first_minimum": _POSITION_OF_EXTREME.format(name="first_minimum", beats="<"),
    "first_maximum": _POSITION_OF_EXTREME.format(name="first_maximum", beats=">"),
    "multiply": _MULTIPLY,
    "floor_divide": _FLOOR_DIVIDE,
    "inverse_cube_of_root": _INVERSE_CUBE_OF_ROOT,
    "round_to_tf32": _ROUND_TO_TF32,
} | {
    name: _INSTRUCTION.format(name=name, ptx=ptx, purpose=purpose)
    for name, ptx, purpose in (
        ("round_to_bfloat16", ROUND_TO_BFLOAT16, "Paired with a zero, it is a float32 already."),
        ("flushing_exp2", FLUSHING_EXP2, "It is within 2 ULP, but a subnormal result is zero."),
        ("flushing_rsqrt", FLUSHING_RSQRT, "It is within 2 ULP, but takes subnormals for zero."),
        ("rough_tanh", ROUGH_TANH, "It is within an eighth of a bfloat16's ULP."),
    )
}


def helpers_used_by(code: str) -> list[str]:
    names = set(re.findall(r"(?<![\w.])\w+", code))
    return [text.strip() for name, text in HELPERS.items() if name in names]
