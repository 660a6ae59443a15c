"""The one exception that clika raises, and its warning."""

import enum
from typing import Any

from clika_core._printable import printable, printable_lines


class Status(enum.Enum):
    """The kind of a `ClikaError`.

    - INVALID_ARGUMENT: a bad model, file, input or option.
    - NOT_FOUND: no such file, backend, device or transform.
    - FAILED_PRECONDITION: the wrong state, such as running before `finalize` or after `close`.
    - UNIMPLEMENTED: valid, but not supported by clika or by the device.
    - UNAVAILABLE: the device cannot be used. The message has the cause and the fix.
    - RESOURCE_EXHAUSTED: out of memory, or past a limit.
    - INTERNAL: a fault of clika or of a plugin.
    - DEADLINE_EXCEEDED: the run was stopped at its timeout.
    - CANCELLED: the run was stopped in another way.
    """

    INVALID_ARGUMENT = enum.auto()
    NOT_FOUND = enum.auto()
    FAILED_PRECONDITION = enum.auto()
    UNIMPLEMENTED = enum.auto()
    UNAVAILABLE = enum.auto()
    RESOURCE_EXHAUSTED = enum.auto()
    INTERNAL = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    CANCELLED = enum.auto()


class ClikaError(Exception):
    """A refusal: `code` gives its kind, and `message` names the cause, with any control characters escaped."""

    def __init__(self, code: Status, message: str) -> None:
        # Only an internal fault quotes something of several lines, such as a compiler's log.
        message = printable_lines(message) if code is Status.INTERNAL else printable(message)
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message)


class WrongForm(TypeError):
    """The cause of an INTERNAL error in which a plugin's result has another type or shape than was planned."""


class PlanningWarning(RuntimeWarning):
    """A backend failed to compile some nodes, which fall back to its kernels or to the CPU."""


def invalid(message: str) -> ClikaError:
    """An INVALID_ARGUMENT error for a bad model or a bad input. The caller raises it."""
    return ClikaError(Status.INVALID_ARGUMENT, message)


def unsupported(message: str) -> ClikaError:
    """An UNIMPLEMENTED error for something that ONNX allows and clika or a backend lacks. The caller raises it."""
    return ClikaError(Status.UNIMPLEMENTED, message)
