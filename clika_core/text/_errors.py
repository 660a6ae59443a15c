"""The refusals of this package."""

import importlib
from types import ModuleType

from clika_core import ClikaError, Status


def invalid(message: str) -> ClikaError:
    return ClikaError(Status.INVALID_ARGUMENT, message)


def not_found(message: str) -> ClikaError:
    return ClikaError(Status.NOT_FOUND, message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that only one of clika's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ClikaError(Status.UNAVAILABLE, f"this needs {module}: pip install 'clika[{extra}]'") from error
