"""ModelGraph: a compiled model, from optimizing and placing to serving.

Pickles name this module and class, so both keep their names. What a warm start does not need is imported inside the
methods that use it.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from clika_core import _forking
from clika_core._errors import ClikaError, Status, invalid
from clika_core._plugins.placement import Device, Stream
from clika_core._plugins.registry import installed
from clika_core._runtime.contents import Contents
from clika_core._runtime.engine import Engine
from clika_core._runtime.feeds import Interface
from clika_core._runtime.lifecycle import as_refusal, build_engine, engine_from_model, engine_from_stored, retire
from clika_core._runtime.plan_sources import Keeper
from clika_core._runtime.run_queue import RunQueue
from clika_core._runtime.storage.plan_cache import CacheEntry, CacheLookup, Compiled
from clika_core._runtime.storage.stored_graph import StoredGraph
from clika_core._stopping import Stop, Stopped, raise_if_stopped
from clika_core._types import CompileOptions, ExecutionOptions, TensorSpec, timeout_of

if TYPE_CHECKING:
    import onnx_ir as ir

    from clika_core._optimizer.options import OptimizeOptions
    from clika_core._optimizer.report import OptimizeReport
    from clika_core._runtime.executor import Executor
    from clika_core._runtime.reports import PlacementReport
    from clika_core._runtime.state.state import State


class ModelGraph:
    """A model on its way to a device, or serving there. Get one from `clika.load` or `OnnxModel.compile`.

    Any number of threads may run it at once. After `close` or `take`, every use is FAILED_PRECONDITION.
    """

    @_forking.postponed()
    def __init__(self, model: ir.Model, options: CompileOptions) -> None:
        from clika_core._compiler.analysis import declare_outputs

        declare_outputs(model)
        contents = Contents(model, options, installed().resolve("cpu")[0])
        contents.transforms = [*installed().transforms()]
        self._adopt(contents, None)

    @classmethod
    def _from_stored(
        cls,
        stored: StoredGraph,
        where: Any,
        options: CompileOptions,
        ranks: Mapping[int, int],
        *,
        with_plans: bool = True,
        keeper: Keeper | None = None,
    ) -> ModelGraph:
        """A finalized graph. Raises Damaged if what is stored makes none."""
        device, stream = installed().resolve(where)
        contents = Contents(stored, options, device)
        contents.stream = stream
        engine = engine_from_stored(contents, ranks, keeper) if with_plans else engine_from_model(contents, ranks)
        graph = object.__new__(cls)
        graph._adopt(contents, engine)
        return graph

    def _adopt(self, contents: Contents | None, engine: Engine | None) -> None:
        self._contents, self._engine = contents, engine
        self._states: weakref.WeakSet[State] = weakref.WeakSet()
        self._after_fork()
        _forking.watch(self)

    def _after_fork(self) -> None:
        self._lock, self._queue = threading.RLock(), RunQueue()

    @property
    def device(self) -> Device:
        """Where it serves, or will once it is finalized."""
        return self._held().device

    @property
    def model(self) -> ir.Model:
        """The graph as it stands, optimized or not. Change it through `transforms` only."""
        return self._held().get_model()

    @property
    def input_names(self) -> list[str]:
        """The inputs that must be fed, in order. Those that have an initializer are not listed."""
        return list(self._interface().input_names)

    @property
    def output_names(self) -> list[str]:
        """The outputs' names, in the order of `run`'s results."""
        return list(self._interface().output_names)

    def inputs(self) -> list[TensorSpec]:
        """What the model declares for each of `input_names`."""
        return list(self._interface().inputs)

    def outputs(self) -> list[TensorSpec]:
        """What the model declares for each of `output_names`."""
        return list(self._interface().outputs)

    @property
    def is_finalized(self) -> bool:
        """Whether it can run."""
        return self._engine is not None

    @property
    def is_empty(self) -> bool:
        """Whether it was closed, or taken from."""
        return self._contents is None

    @property
    def transforms(self) -> list[Callable[[ir.Model], bool]]:
        """This graph's own list, which `optimize` repeats."""
        return self._held().transforms

    @transforms.setter
    def transforms(self, transforms: list[Callable[[ir.Model], bool]]) -> None:
        self._held().transforms = list(transforms)

    @property
    def executor(self) -> Executor:
        """A view of the finalized graph by position, with the records of this thread's last run."""
        from clika_core._runtime.executor import Executor

        self._finalized()
        return Executor(self)

    @_forking.postponed()
    def optimize(self, options: OptimizeOptions | None = None) -> OptimizeReport:
        """Repeat the transforms until nothing changes. One that fails is undone and skipped. Only before `finalize`."""
        from clika_core._frontend.files.weights import check_weights_unchanged
        from clika_core._optimizer.driver import optimize
        from clika_core._optimizer.options import OptimizeOptions

        options = options or OptimizeOptions()
        with self._lock:
            contents = self._held()
            if self.is_finalized:
                raise ClikaError(Status.FAILED_PRECONDITION, "a finalized graph cannot be optimized any more")
            check_weights_unchanged(contents.get_model())
            model = contents.specialized_model() if options.specialize else contents.get_model()
            optimized, report = optimize(model, contents.transforms, options)
            contents.set_model(optimized)
            return report

    def to(self, where: Device | Stream | str | Any) -> Self:
        """Choose the device or stream; a finalized graph moves there, or stays where it is if that fails."""
        with self._lock:
            contents, old = self._held(), self._engine
            device, stream = installed().resolve(where)
            if old is not None and device == old.device and device.shares_memory(old.stream, stream):
                self._engine = old.on_stream(stream)
            elif old is not None:
                self._engine = build_engine(contents, device, stream, old.ranks)
            contents.device, contents.stream = device, stream
            retire(old, self._engine)
        return self

    def finalize(self) -> Self:
        """Place the nodes, pack the weights, and plan order and memory. A second call changes nothing.

        From then on the graph does not depend on the model's files, which may be changed or deleted.
        """
        with self._lock:
            contents = self._held()
            engine = self._engine or build_engine(contents, contents.device, contents.stream, {})
            if contents.stored is None:
                from clika_core._frontend.files.weights import detach_weights

                detach_weights(contents.get_model())
            self._engine = engine
        return self

    finalize_graph = finalize

    def _finalize_into(self, cache: CacheLookup) -> CacheEntry | None:
        """Compile and store. Only if that fails is `finalize` needed, to make this graph independent of its files."""
        contents = self._held()

        def compile_plans() -> Compiled:
            self._engine = engine = build_engine(contents, contents.device, contents.stream, {})
            return engine.variant.kept(), engine.compiler.packed_here()

        return cache.store(self.model, contents.interface(), compile_plans)

    def run(
        self,
        inputs: Any,
        bound_outputs: Any = None,
        *,
        options: ExecutionOptions | None = None,
        state: State | None = None,
    ) -> list[Any]:
        """Compute the outputs from a list or dict of inputs. They are fresh arrays, in the order of `output_names`.

        `bound_outputs` is a list or dict of buffers, which are written and returned in the place of fresh arrays. A
        buffer must have its output's type and shape, be writable, and overlap no input and no other buffer. If one is
        refused, none is written. After any other error their contents are undefined, and the graph serves on.

        With a `state`, its inputs are left out of the call and its outputs out of the result. It moves on only if the
        run succeeds.
        """
        if options is None and state is None:
            return self._serve(inputs, bound_outputs, None, None)
        serve = self._serve if options is None else self._serve_in_time
        if state is None:
            return serve(inputs, bound_outputs, options, None)
        return serve([inputs], bound_outputs, options, [state])[0]

    async def run_async(
        self,
        inputs: Any,
        bound_outputs: Any = None,
        *,
        options: ExecutionOptions | None = None,
        state: State | None = None,
    ) -> list[Any]:
        """`run` for asyncio. The arguments must not change until it is done, and the results are then complete.

        About one run for each core goes on at once. The others wait their turn, which counts against their timeout.
        Cancelling the task stops the run. When the task raises, the run has ended, and the state is as it was.
        """
        from clika_core._runtime.awaiting import AwaitedRun
        from clika_core._runtime.state.state import tentative

        run = functools.partial(self.run, inputs, bound_outputs, options=options)
        if state is None:
            return await AwaitedRun(run, self._finalized, self._queue).results()
        # The task may be cancelled after its run has ended. So the state moves on here, and not on the run's thread.
        with tentative(state) as draft:
            return await AwaitedRun(functools.partial(run, state=draft), self._finalized, self._queue).results()

    def run_many(
        self, inputs: Sequence[Any], states: Sequence[State], *, options: ExecutionOptions | None = None
    ) -> list[list[Any]]:
        """One run for each state, with the results of separate runs, bit for bit. All states move on, or none.

        `inputs` has each run's list or dict, and the result has each run's outputs. Where caches grow in place and
        there are no `options`, up to 16 runs of one token read the weights once between them.
        """
        if not isinstance(inputs, list | tuple) or not isinstance(states, list | tuple) or len(inputs) != len(states):
            raise invalid("run_many takes a list with each run's inputs, and an equally long list of states")
        return self._serve_in_time(inputs, None, options, states)

    def new_state(self, mapping: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> State:
        """A state, which carries outputs into the inputs of its next run.

        `mapping` has each output's name by its input's, and `initial` has first values by input name. Without one, a
        growing axis starts empty and the rest is zeros, with the batch size of the first run. A state follows its
        graph through `to` and `take`, and is closed with it.
        """
        from clika_core._runtime.state.state import new_state

        return new_state(self._finalized(), mapping, initial, self._states)

    def _serve_in_time(
        self, inputs: Any, bound_outputs: Any, options: ExecutionOptions | None, states: Sequence[State] | None
    ) -> list[Any]:
        def serve() -> list[Any]:
            results = self._serve(inputs, bound_outputs, options, states)
            if states is None:  # States have moved on by now, after a last look of their own.
                raise_if_stopped()
            return results

        return serve() if (timeout := timeout_of(options)) is None else Stop(timeout).run(serve)

    def _serve(
        self, inputs: Any, bound_outputs: Any, options: ExecutionOptions | None, states: Sequence[State] | None
    ) -> list[Any]:
        while True:
            engine = self._engine or self._finalized()
            running = engine.running
            try:
                running.append(None)  # Inside, so that Ctrl-C cannot come between this and the `finally`.
                if engine is self._engine:  # Else `to` or `close` came between, and may not have seen this call.
                    if states is None:
                        return engine.run(inputs, bound_outputs, options)
                    from clika_core._runtime.state.state import run_with_states

                    return run_with_states(engine, inputs, states, bound_outputs, options, self._states)
            except ClikaError:
                raise
            except Stopped:
                engine.device.synchronize(engine.stream)
                raise
            except Exception as error:
                raise as_refusal("running", engine.device, error) from error
            finally:
                running.pop()

    def placement_report(self) -> PlacementReport:
        """Where each node of `model` runs, under the plan that served last."""
        from clika_core._runtime.reports import report_of

        summary = self._finalized().latest_summary()
        return report_of(summary, [(node.name or "", node.op_type) for node in self.model.graph], str(self.device))

    @_forking.postponed()
    def save_compiled(self, path: str | os.PathLike[str]) -> None:
        """Write the finalized graph as one file for `clika.load_compiled`, atomically.

        The file has the plans made so far, their machine code and packed weights, and the ONNX that they came from.
        A backend that cannot store its code, as the GPU backends cannot, compiles again when the file is opened.
        """
        from clika_core._runtime import compiled

        with self._lock:
            compiled.save(self._held(), self._finalized(), path)

    def take(self) -> ModelGraph:
        """Hand the graph to a new object, and leave this one empty."""
        with self._lock:
            heir = object.__new__(type(self))
            heir._adopt(self._held(), self._engine)
            heir._states, self._states = self._states, heir._states
            self._contents = self._engine = None
        return heir

    def close(self) -> None:
        """Wait for running calls, and release the memory on host and device. A second call changes nothing."""
        with self._lock:
            contents, engine = self._contents, self._engine
            self._contents = self._engine = None
            retire(engine, None)
            for state in list(self._states):
                state._values = None
        self._queue.close()
        if contents is not None:
            contents.release()

    def __enter__(self) -> Self:
        self._held()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "empty" if self.is_empty else f"{'finalized' if self.is_finalized else 'compiled'} for {self.device}"
        return f"<ModelGraph, {state}>"

    def __getstate__(self) -> dict[str, Any]:
        from clika_core._runtime import pickling

        with self._lock:
            return pickling.pickled(self._held(), self._engine.ranks if self._engine else None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from clika_core._runtime import pickling

        model, options, transforms = pickling.unpickled(state)
        ModelGraph.__init__(self, model, options)
        self.transforms = transforms
        contents = self.to(state["device"])._held()
        if state["ranks"] is not None:
            self._engine = build_engine(contents, contents.device, None, state["ranks"])

    def _held(self) -> Contents:
        if (contents := self._contents) is None:
            raise ClikaError(Status.FAILED_PRECONDITION, "this ModelGraph is empty: it was closed, or taken")
        return contents

    def _finalized(self) -> Engine:
        if (engine := self._engine) is None:
            self._held()
            raise ClikaError(Status.FAILED_PRECONDITION, "this ModelGraph is not finalized: call finalize() first")
        return engine

    def _interface(self) -> Interface:
        engine = self._engine
        return engine.interface if engine else self._held().interface()
