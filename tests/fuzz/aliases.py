"""Every kind of view, the other calls that share their operand's memory, and updates to them."""

# They keep whole numbers small, and round nothing that a sum would not.
UPDATES = ["{0}.neg_()", "{0}.fill_(2)", "{0}.add_(1)", "{0}[..., ::2] = 1", "{0}[0].zero_()"]
UPDATES += ["{0}.copy_({0}.flip(-1))", "{0} -= 1", "torch.neg({0}.clone(), out={0})"]


def random_alias(random, x, value, is_trained):
    """Returns the text of an alias of the text `x`, whose value is given. Eager may refuse it."""
    dim, other = (random.randrange(max(value.ndim, 1)) for _ in range(2))
    extent = value.shape[dim] if value.ndim else 1
    start, size, step = random.randrange(extent), random.randint(1, 4), random.randint(1, 5)
    split = random.choice(["split", "chunk", "tensor_split"])
    strides = [random.randint(0, 4) for _ in range(2)]
    offset = random.choice(["", f", {start}"])
    forms = [
        f"{x}.transpose({dim}, {other})",
        f"{x}.movedim({dim}, {other})",
        f"{x}.unsqueeze({dim})",
        f"{x}.squeeze()",
        f"{x}.narrow({dim}, {start}, {random.randint(1, extent - start)})",
        f"{x}[..., {start % 2}::{step}]",
        f"{x}.select({dim}, {start})",
        f"{x}.view(-1)",
        f"{x}.unflatten({dim}, ({size}, -1))",
        f"{x}.diagonal({random.randint(-1, 1)})",
        f"{x}.expand({size}, *{x}.shape)",
        *[f"{x}.unfold({dim}, {size}, {step})"] * 2,  # with gaps, or with windows that overlap
        f"{x}.unfold({dim}, {size}, {size})",
        f"{x}.{split}({size}, {dim})[-1]",
        f"{x}.unbind({dim})[{start}]",
        f"{x}.to({value.dtype})",
        f"F.dropout({x}, training=False)",
    ]
    # What lies in the gaps of an input differs between its copies.
    is_whole = value.untyped_storage().nbytes() == value.nbytes and 0 not in value.stride()
    if is_whole and value.is_contiguous():
        forms += [f"{x}.as_strided(({size}, {step}), {strides}{offset})"] * 2
    if value.is_complex():
        forms += [f"{x}.real", f"{x}.imag", f"{x}.conj()", f"torch.view_as_real({x})"] * 2
    if not is_trained:  # these cut the gradient
        forms += [f"{x}.detach()", f"{x}.data", f"{x}.new_empty(0).set_({x})"]
        forms += [f"({x} * 2).set_({x})", f"{x}.unsafe_{random.choice(['split', 'chunk'])}(2)[0]"]
        forms += [f"torch.ops.aten._unsafe_view({x}, {list(value.shape)})"]
    return random.choice(forms)
