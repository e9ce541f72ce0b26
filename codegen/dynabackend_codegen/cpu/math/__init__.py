"""Operations that take several instructions, written as expressions over placeholder operands."""
