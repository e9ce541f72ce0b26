"""Exceptions and warnings."""


class CompileError(RuntimeError):
    """Our compiler failed and the `strict` option forbids running through ATen instead."""


class VerificationError(RuntimeError):
    """With the `verify` option: a kernel's result differs from ATen's."""


class FallbackWarning(UserWarning):
    """Our compiler failed on a region or a graph, which now runs through ATen."""


class LeftToEager(RuntimeError):
    """Tracing would not give eager's behaviour for a graph. The message says why."""


class TracingFailed(LeftToEager):
    """AOTAutograd raised the error that is this one's cause."""


class Unsupported(Exception):
    """Raised by a lowering that declines an op. The op is called through ATen instead.

    That is no failure: the message is the reason shown in reports. Invalid arguments are declined
    too, so that ATen raises its own error for them.
    """


_UPDATED = "_dynabackend_updated_inputs"


def note_updated_inputs(error: BaseException) -> None:
    """Record that the failed call may have written to its inputs, so it must not be repeated."""
    setattr(error, _UPDATED, True)


def has_updated_inputs(error: BaseException) -> bool:
    return hasattr(error, _UPDATED)
