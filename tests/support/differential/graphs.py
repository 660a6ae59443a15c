"""Random graphs from seeds, run on a device, and cut down to a few nodes when they fail."""

import contextlib
import random
import warnings

import attrs
import hypothesis
import numpy as np
import onnx
import onnx.printer
from hypothesis import strategies as st
from onnx import helper
from support.differential import patterns  # noqa: F401 (importing registers its recipes)
from support.differential.bounds import OPEN, distance
from support.differential.builder import RUNS, Builder, Rejected, is_static
from support.differential.operators import RECIPES, type_code

from clika_core._errors import PlanningWarning
from clika_core.conformance._comparison import Mismatch


@attrs.frozen
class RandomGraph:
    """Whatever the calls read, and none of them gives, is an input or a constant."""

    calls: list
    outputs: list
    opset: int
    #: How dynamic sizes are named: "truly", all by one name, or not at all.
    naming: str
    runs: tuple = (*range(RUNS), 0)
    #: Whether float16 is declared as float32, so that any value can be cut off as an input.
    is_widened: bool = False

    @classmethod
    def build(cls, seed, steps):
        """`steps` are pairs of a recipe's name and its own seed, so that dropping one changes little else."""
        builder = Builder(seed)
        for name, step_seed in steps:
            builder.reseed(step_seed)
            with contextlib.suppress(Rejected):
                RECIPES[name](builder)
        builder.reseed(seed)
        read = {x for call in builder.calls for x in call.inputs}
        made = [y for call in builder.calls for y in call.outputs]
        also = builder.choice([0, 0, 0.05, 0.3])
        outputs = [y for y in made if builder.chance(also if y in read else 0.95)] or made[-1:]
        return cls(builder.calls, outputs, builder.opset, builder.choice(["truly", "truly", "truly", "alike", "not"]))

    @classmethod
    def from_seed(cls, seed, recipes=()):
        rng = random.Random(seed)
        names = rng.choices(list(recipes or RECIPES), k=rng.choice([1, 2, 3, 4, 6]))
        return cls.build(seed, [(name, rng.getrandbits(32)) for name in names])

    @property
    def sources(self):
        made = {y for call in self.calls for y in call.outputs}
        return list(dict.fromkeys(x for call in self.calls for x in call.inputs if x and x not in made))

    def feeds(self, run):
        return {x.name: self._stored(x, run).value for x in self.sources if not x.is_constant}

    def model(self):
        nodes = [
            helper.make_node(
                c.op_type, [x.name if x else "" for x in c.inputs], [y.name for y in c.outputs], **c.attributes
            )
            for c in self.calls
        ]
        inputs = [self._declare(x, map(self._size, x.shape)) for x in self.sources if not x.is_constant]
        outputs = [self._declare(y, [None] * y.rank) for y in self.outputs]
        weights = [
            onnx.numpy_helper.from_array(self._stored(x, 0).value, x.name) for x in self.sources if x.is_constant
        ]
        graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
        return helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", self.opset)])

    def _declare(self, tensor, shape):
        return helper.make_tensor_value_info(tensor.name, type_code(self._stored(tensor, 0).value.dtype), list(shape))

    def _stored(self, tensor, run):
        return tensor.balls[run] if self.is_widened else tensor.stored(run)

    def _size(self, size):
        if is_static(size):
            return size
        return {"truly": "n" + "_".join(map(str, size)), "alike": "n", "not": None}[self.naming]

    def share_checked(self):
        """Of the outputs' elements, those that are held to a hundredth of their tensor's scale or less."""
        balls = [ball for y in self.outputs for ball in y.balls if ball.value.size]
        return [np.mean(ball.radius <= ball.size.max() / 100) for ball in balls]

    def fault(self, settings):
        """What goes wrong under these conformance settings, if anything does."""
        try:
            with warnings.catch_warnings(action="error", category=PlanningWarning):
                warnings.filterwarnings("ignore", ".*run on the CPU")
                with settings.load(self.model()) as graph:
                    for run in self.runs:
                        for y, found in zip(self.outputs, graph.run(self.feeds(run)), strict=True):
                            if difference := _difference(found, self._stored(y, run)):
                                return f"wrong: {y.name} in run {run}: {difference}"
        except Exception as error:
            return f"{getattr(error, 'code', type(error).__name__)}: {error}"
        return None

    def reduced(self, settings):
        """A graph with the same kind of fault, from which no node, output or run can be taken."""

        def kind(graph):
            return (graph.fault(settings) or "").partition(":")[0]

        graph, wanted = self, kind(self)
        while smaller := next((other for other in graph._smaller() if kind(other) == wanted), None):
            graph = smaller
        return graph

    def _smaller(self):
        rounds = any(call.op_type == "Cast" and call.outputs[0].dtype == np.float16 for call in self.calls)
        if not self.is_widened and not rounds:
            yield attrs.evolve(self, is_widened=True)
        if len(self.outputs) > 1:
            yield from (self._with(self.calls, [y]) for y in self.outputs)
        for call in reversed(self.calls):
            others = [other for other in self.calls if other is not call]
            kept = [y for y in self.outputs if y not in call.outputs]
            exposed = [x for x in call.inputs if x not in kept and any(x in other.outputs for other in others)]
            outputs = kept + (exposed if kept != self.outputs else [])
            cut_off = (y for y in call.outputs if any(y in other.inputs for other in others))
            if outputs and (self.is_widened or all(y.survives_storage for y in cut_off)):
                # A node's results are cut off as inputs, which have exactly the values that were computed.
                yield self._with(others, list(dict.fromkeys(outputs)))
        if len(self.runs) > 1:
            yield from (attrs.evolve(self, runs=(run,)) for run in range(RUNS))

    def _with(self, calls, outputs):
        needed, live = set(outputs), []
        for call in reversed(calls):
            if needed.intersection(call.outputs):
                needed.update(call.inputs)
                live.insert(0, call)
        return attrs.evolve(self, calls=live, outputs=outputs)

    def __str__(self):
        model = self.model()
        constants = [x for x in self.sources if x.is_constant]
        model.graph.ClearField("initializer")
        lines = [f"opset {self.opset}", onnx.printer.to_text(model.graph)]
        lines += [f"constant {x.name}: {_describe(self._stored(x, 0).value)}" for x in constants]
        lines += [f"run {run}, {name}: {_describe(x)}" for run in set(self.runs) for name, x in self.feeds(run).items()]
        return "\n".join(lines)


def _describe(array):
    specials = "" if np.isfinite(array).all() else f" with {np.unique(array[~np.isfinite(array)]).tolist()}"
    return f"{array.dtype}{list(array.shape)}{f' = {array.tolist()}' if array.size <= 8 else specials}"


def _difference(found, ball):
    expected = ball.value
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"expected {expected.dtype}{list(expected.shape)}, found {found.dtype}{list(found.shape)}"
    with np.errstate(all="ignore"):
        differs = (distance(found, expected) > ball.radius) & (ball.radius != OPEN)
    if not differs.any():
        return None
    at = tuple(np.argwhere(differs)[0].tolist())
    first = f"at {at} expected {expected[at]!s} ± {ball.radius[at]:.2g}, found {found[at]!s}"
    return f"{differs.sum()} of {differs.size} differ; {first}"


def check(graph, settings):
    """Raise a Mismatch with a reproducer unless the device, optimized and not, agrees with a float64 evaluation."""
    for variant in (attrs.evolve(settings, optimize=optimize) for optimize in (False, True)):
        if graph.calls and graph.fault(variant):
            small = graph.reduced(variant)
            raise Mismatch(f"optimize={variant.optimize}, {small.fault(variant)}\n{small}")


def agrees(settings, recipe, examples):
    """Let Hypothesis search the graphs that have this recipe among others, the same ones in every run."""
    seeds = st.integers(0, 2**32)
    others = st.lists(st.tuples(st.sampled_from(list(RECIPES)), seeds), max_size=2)

    @hypothesis.seed(recipe)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # `check` cuts the graph itself down, which gets further.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(seeds, others, seeds, others)
    def search(seed, before, own_seed, after):
        check(RandomGraph.build(seed, [*before, (recipe, own_seed), *after]), settings)

    search()
