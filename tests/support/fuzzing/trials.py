"""Loads and runs mutated models in a child process, under a cap on memory and on CPU time."""

import contextlib
import enum
import faulthandler
import gc
import mmap
import multiprocessing
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

from support.fuzzing.mutations import mutated
from support.jit.guards import HOST, compiling_for, fence

import clika_core as clika
from clika_core._errors import PlanningWarning

CPU_SECONDS = 10
LOOP_SECONDS = 0.5
ADDRESS_SPACE_BYTES = 1 << 30
MEMORY_LIMIT = 4 << 20


class Outcome(enum.IntEnum):
    NOT_TRIED = 0
    REFUSED_AT_LOAD = 1
    REFUSED_AT_RUN = 2
    RAN_ON_NUMPY = 3
    RAN_ON_THE_JIT = 4
    #: A Loop may rightly have no end. It must only yield to Ctrl-C.
    LOOP_INTERRUPTED = 5
    FAULT = 6


def variant(seeds, number):
    """The model's bytes, its inputs, and the options to load it with. `seeds` has a list for each source."""
    rng = random.Random(number)
    model, feeds = mutated(rng.choice(rng.choice(seeds)), rng)
    return model, feeds, {"optimize": rng.random() < 0.3, "memory_limit": MEMORY_LIMIT}


def fuzz(seeds, numbers):
    """Counts the outcomes, and describes each fault on stderr. A new child takes over from one that dies."""
    outcomes = mmap.mmap(-1, len(numbers))
    with contextlib.suppress(KeyboardInterrupt):
        while (start := outcomes.find(bytes([Outcome.NOT_TRIED]))) >= 0:
            arguments = seeds, numbers, outcomes, start
            child = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
            child.start()
            child.join()
            if code := child.exitcode:
                culprit = outcomes.find(bytes([Outcome.NOT_TRIED]))
                outcomes[culprit] = Outcome.FAULT
                _report(numbers[culprit], signal.strsignal(-code) if code < 0 else f"exit status {code}")
    return Counter(map(Outcome, outcomes[:]))


def _serve(seeds, numbers, outcomes, start):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (in_use + ADDRESS_SPACE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(sys.__stderr__)
    faulthandler.register(signal.SIGPROF, sys.__stderr__, chain=True)
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", PlanningWarning)
    gc.freeze()
    walks = []

    def fence_and_count(program, partition):
        fence(program, partition)
        walk = program._walk
        program._walk = lambda *arguments: walks.append(None) or walk(*arguments)

    with compiling_for(HOST, fence_and_count):
        for position in range(start, len(numbers)):
            walks.clear()
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            outcome = _try(numbers[position], *variant(seeds, numbers[position]))
            outcomes[position] = Outcome.RAN_ON_THE_JIT if outcome is Outcome.RAN_ON_NUMPY and walks else outcome


def _try(number, model, feeds, options):
    refusal = Outcome.REFUSED_AT_LOAD
    try:
        with clika.load(model, **options) as graph:
            refusal = Outcome.REFUSED_AT_RUN
            has_loop = any(node.op_type == "Loop" for node in graph.model.graph.all_nodes())
            try:
                # Again and again, since Python drops an interrupt that comes during a weak reference's callback.
                signal.setitimer(signal.ITIMER_VIRTUAL, LOOP_SECONDS if has_loop else 0, LOOP_SECONDS)
                graph.run({name: feeds[name] for name in graph.input_names if name in feeds})
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return Outcome.RAN_ON_NUMPY
    except KeyboardInterrupt:
        return Outcome.LOOP_INTERRUPTED
    except Exception as error:
        if isinstance(error, clika.ClikaError) and error.code is not clika.Status.INTERNAL:
            return refusal
        _report(number, _origin(error))
        return Outcome.FAULT


def _origin(error):
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return f"{error!r:.200} at " + " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[::-1])


def _report(number, fault):
    print(f"model {number}: {fault}", file=sys.__stderr__, flush=True)
