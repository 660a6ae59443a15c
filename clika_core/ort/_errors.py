"""ONNX Runtime's exception classes. Each is a ClikaError too."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from clika_core._errors import ClikaError, Status


class _OrtError(ClikaError):
    def __init__(self, message: str = "", code: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(code, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.code)


class Fail(_OrtError):
    """A failure of no more specific kind."""


class InvalidArgument(_OrtError):
    """A wrong name, type, shape or option."""


class MissingInput(InvalidArgument, ValueError):
    """ONNX Runtime raises a ValueError for an input that is not fed."""


class NoSuchFile(_OrtError):
    """The model, or its external data, is not there."""


class InvalidProtobuf(_OrtError):
    """The file cannot be read as a model."""


class InvalidGraph(_OrtError):
    """The model breaks ONNX's rules."""


class NotImplemented(_OrtError):
    """The model has operators that clika lacks, or something needs ONNX Runtime's own binaries."""


class EPFail(_OrtError):
    """The device cannot be used."""


class RuntimeException(_OrtError):
    """Memory ran out, or a limit was reached."""


class ModelLoadCanceled(_OrtError):
    """`set_load_cancellation_flag` was set."""


class NoModel(_OrtError):
    """Never raised, but clients name it."""


class EngineError(_OrtError):
    """Never raised, but clients name it."""


class ModelLoaded(_OrtError):
    """Never raised, but clients name it."""


_BY_STATUS = {
    Status.NOT_FOUND: NoSuchFile,
    Status.UNIMPLEMENTED: NotImplemented,
    Status.UNAVAILABLE: EPFail,
    Status.RESOURCE_EXHAUSTED: RuntimeException,
}


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplemented(f"{name} is not supported: {reason}", Status.UNIMPLEMENTED)  # noqa: F901 (the class above)


def translate(error: ClikaError, if_invalid: type[_OrtError] = InvalidArgument) -> _OrtError:
    """ONNX Runtime tells invalid files, graphs and arguments apart, so the caller says which it would be."""
    if isinstance(error, _OrtError):
        return error
    kind = if_invalid if error.code is Status.INVALID_ARGUMENT else _BY_STATUS.get(error.code, Fail)
    return kind(error.message, error.code)


@contextlib.contextmanager
def translated(if_invalid: type[_OrtError] = InvalidArgument) -> Iterator[None]:
    try:
        yield
    except ClikaError as error:
        raise translate(error, if_invalid) from None
