"""The ways in which tracing a call can end without a Program."""


class JitError(RuntimeError):
    """A function does something that compiled code could not repeat."""


class Interruption(BaseException):
    """Stops a trial run. It is no `Exception`, so that the function's own handlers let it pass."""


class MustRunEagerly(Interruption):
    """Only eager mode gives this call's result. The message completes "It runs eagerly, since"."""


class UnknownUse(MustRunEagerly):
    """The function is about to use something that is not known to be safe, and has no guard."""


class TooManyTensors(Interruption):
    """The function trains so many tiny Tensors that compiling it takes hundreds of calls to pay."""


class NeedsPlainValues(Interruption):
    """The function could tell a varying number or array from its stand-in."""
