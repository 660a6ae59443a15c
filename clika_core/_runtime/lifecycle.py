"""How an engine comes to be, and how it ends."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from clika_core import _forking
from clika_core._errors import ClikaError, Status
from clika_core._plugins.placement import Device, Stream
from clika_core._runtime.contents import Contents
from clika_core._runtime.engine import Engine
from clika_core._runtime.plan_sources import Keeper
from clika_core._runtime.storage.archive import Damaged


@_forking.postponed()
def build_engine(contents: Contents, device: Device, stream: Stream | None, ranks: Mapping[int, int]) -> Engine:
    """Compile the model for a device."""
    try:
        engine = Engine(contents, device, stream, reuses_weights=False)
        engine.warn_of(engine.prepare(ranks))
    except ClikaError:
        raise
    except Exception as error:
        raise as_refusal("finalizing", device, error) from error
    return engine


def engine_from_stored(contents: Contents, ranks: Mapping[int, int], keeper: Keeper | None) -> Engine:
    """Load the stored plans. Raises Damaged if they make no engine."""
    assert contents.stored is not None
    if not (plans := contents.stored.plans()):
        return engine_from_model(contents, ranks)
    try:
        engine = Engine(contents, contents.device, contents.stream, reuses_weights=True)
        engine.warn_of(engine.prepare(ranks, plans, keeper))
    except (ClikaError, Damaged):
        raise
    except MemoryError as error:
        raise as_refusal("finalizing", contents.device, error) from error
    except Exception as error:
        raise Damaged(f"malformed ({type(error).__name__}: {error})") from error
    return engine


def engine_from_model(contents: Contents, ranks: Mapping[int, int]) -> Engine:
    """Compile the stored model, whose plans are of no use here. Raises Damaged if it cannot be read."""
    assert contents.stored is not None
    contents.set_model(contents.stored.model())
    return build_engine(contents, contents.device, contents.stream, ranks)


def as_refusal(action: str, device: Device, error: Exception) -> ClikaError:
    if isinstance(error, MemoryError):
        return ClikaError(Status.RESOURCE_EXHAUSTED, f"out of memory on {device}: {error}")
    return ClikaError(Status.INTERNAL, f"{action} on {device} failed: {type(error).__name__}: {error}")


def retire(engine: Engine | None, successor: Engine | None) -> None:
    """Wait for its calls and for the work that they queued, then free what it holds."""
    if engine is not None:
        while engine.running:  # Polling keeps locks off the path of a run.
            time.sleep(0.001)
        with contextlib.suppress(Exception):  # A graph must be able to leave a device that was lost.
            engine.device.synchronize(engine.stream)
        engine.release(successor)
