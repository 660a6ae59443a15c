"""Runs cases in a child process, so that a kernel which crashes or hangs costs one case."""

from __future__ import annotations

import faulthandler
import importlib
import inspect
import multiprocessing
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

from clika_core._errors import ClikaError, PlanningWarning, Status, WrongForm
from clika_core._plugins.registry import installed, register_plugin
from clika_core.conformance._cases import Settings
from clika_core.conformance._comparison import Mismatch
from clika_core.conformance._results import Outcome

Verdict = tuple[Outcome, str]
_OUTCOME_OF_STATUS = {Status.UNIMPLEMENTED: Outcome.UNSUPPORTED, Status.INTERNAL: Outcome.CRASHED}


class Child:
    """A process that has the device open. The parent never touches the device, so it survives whatever happens."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        #: The source file of the Device class that answers for the cases.
        self.device_file = self._start()

    def judge(self, check: Callable[[Settings], None]) -> Verdict:
        if self._pipe.closed:
            self._start()
        try:
            self._pipe.send(check)
            if not self._pipe.poll(self._settings.timeout):
                self.close()
                return Outcome.CRASHED, f"no answer within {self._settings.timeout:g} s"
            outcome, message, is_usable = self._pipe.recv()
        except (EOFError, ConnectionError):
            return Outcome.CRASHED, self._cause_of_death()
        if not is_usable:
            self.close()
        return outcome, message

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _start(self) -> Path:
        # Not a fork: device libraries do not survive one.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process: BaseProcess = context.Process(target=_serve, args=(self._settings, theirs), daemon=True)
        self._process.start()
        theirs.close()
        try:
            greeting: Path | ClikaError = self._pipe.recv()
        except (EOFError, ConnectionError):
            greeting = ClikaError(Status.UNAVAILABLE, f"cannot open {self._settings.device}: {self._cause_of_death()}")
        if isinstance(greeting, ClikaError):
            self.close()
            raise greeting
        return greeting

    def _cause_of_death(self) -> str:
        self._process.join(5)
        self.close()
        code = self._process.exitcode or 0
        return f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"


def _serve(settings: Settings, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    faulthandler.enable()
    try:
        pipe.send(_open_device(settings))
        warnings.filterwarnings("ignore", ".*run on the CPU", RuntimeWarning)
        warnings.simplefilter("error", PlanningWarning)
        while True:
            outcome, message = verdict_of(pipe.recv(), settings)
            is_usable = outcome is not Outcome.CRASHED or verdict_of(_round_trip, settings)[0] is Outcome.PASSED
            pipe.send((outcome, message, is_usable))
    except ClikaError as error:
        pipe.send(error)
    except (EOFError, ConnectionError):
        return


def _open_device(settings: Settings) -> Path:
    for name in settings.plugins:
        try:
            register_plugin(importlib.import_module(name), name)
        except ImportError as error:
            raise ClikaError(Status.NOT_FOUND, f"cannot import the plugin {name!r}: {error}") from error
    device, _ = installed().resolve(settings.device)
    # With fallback on, a device has no excuse that the CPU does not have.
    return Path(inspect.getfile(type(installed().devices("cpu")[0] if settings.cpu_fallback else device)))


def _round_trip(settings: Settings) -> None:
    """After some errors, a GPU's context refuses all further work."""
    device, _ = installed().resolve(settings.device)
    device.download(device.upload(np.zeros(1, np.float32)))


def verdict_of(check: Callable[[Settings], None], settings: Settings) -> Verdict:
    try:
        check(settings)
    except Mismatch as mismatch:
        return Outcome.WRONG, str(mismatch)
    except ClikaError as error:
        if isinstance(error.__cause__, WrongForm):  # The runtime saw it first, but it is a wrong result all the same.
            return Outcome.WRONG, error.message
        return _OUTCOME_OF_STATUS.get(error.code, Outcome.WRONG), error.message
    except Exception as error:
        return Outcome.CRASHED, f"{type(error).__name__}: {error}"
    return Outcome.PASSED, ""
