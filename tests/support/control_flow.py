"""Random models of nested If, Loop and Scan nodes, whose bodies keep their shapes from trip to trip."""

import itertools

import numpy as np
from support.models import parse

STATE = "float[B, 5]"
_ARITHMETIC = [
    "Add({0}, {1})",
    "Sub({0}, {1})",
    "Mul({0}, {1})",
    "Neg({0})",
    "Identity({0})",
    "MatMul({0}, w)",
    "MatMul({0}, v)",
    "Softmax({0})",
    "Gather<axis=1>({0}, shuffled)",
    "Slice({0}, last, beyond, ones, last)",
]


def random_feeds(rng, batch, trips):
    def noise(*shape):
        return rng.standard_normal(shape, np.float32)

    flags = {name: np.array(rng.random() < 0.5) for name in "pq"}
    tables = {"xs": noise(trips, batch, 5), "sx": noise(batch, trips, 5), "v": noise(5, 5) / 3}
    counts = {"n": np.array(trips), "stop": np.array(rng.integers(trips + 1)), "go": np.array(trips > 0)}
    return {"a": noise(batch, 5), "b": noise(batch, 5)} | tables | counts | flags


class RandomModel:
    """Every float value in a scope has the shape of `STATE`. Decisions rest on integers, so rounding changes none."""

    def __init__(self, rng):
        self._rng, self._numbers, self._outputs = rng, itertools.count(), []
        lines, scope = [], ["a", "b"]
        for _ in range(2):
            self._control(lines, scope, [], depth=0)
            self._arithmetic(lines, scope, [])
        lines.append(f"y = Sum({', '.join(scope)})")
        inputs = f"{STATE} a, {STATE} b, float[T, B, 5] xs, float[B, T, 5] sx, float[5, 5] v, int64 n, int64 stop"
        self.text = f"g ({inputs}, bool go, bool p, bool q) => ({', '.join([f'{STATE} y', *self._outputs])}) {{\n"
        self.text += "\n".join([*lines, "}"])
        vectors = {"shuffled": [3, 0, 4, 1, 2], "last": [-1], "beyond": [-6], "ones": [1], "zeros": [0]}
        constants = {name: np.array(x) for name, x in (vectors | {"three": 3, "never": 2**63 - 1}).items()}
        self.proto = parse(self.text, opsets='"": 18', w=rng.standard_normal((5, 5), np.float32) / 3, **constants)

    def _name(self):
        return f"t{next(self._numbers)}"

    def _pick(self, items):
        return items[self._rng.integers(len(items))]

    def _add(self, lines, expression):
        lines.append(f"{(name := self._name())} = {expression}")
        return name

    def _arithmetic(self, lines, scope, counters):
        for _ in range(self._rng.integers(3)):
            row = [f"Gather(xs, {counter})" for counter in counters]
            result = self._add(lines, self._pick(_ARITHMETIC + row).format(scope[-1], self._pick(scope)))
            scope.append(self._add(lines, f"Tanh({result})") if self._rng.random() < 0.6 else result)

    def _control(self, lines, scope, counters, depth):
        self._pick([self._if, self._loop, self._loop, self._scan])(lines, scope, counters, depth)

    def _body(self, scope, counters, depth, count):
        """Its lines and outputs, which may pass on any value that it can see."""
        lines = []
        self._arithmetic(lines, scope, counters)
        if depth < 2 and self._rng.random() < 0.4:
            self._control(lines, scope, counters, depth + 1)
            self._arithmetic(lines, scope, counters)
        chosen = (self._pick(scope[-4:]) for _ in range(count))
        return lines, [self._add(lines, f"{self._pick(['Identity', 'Identity', 'Tanh'])}({x})") for x in chosen]

    def _graph(self, inputs, outputs, lines):
        return f"{self._name()} ({', '.join(inputs)}) => ({', '.join(outputs)}) {{\n" + "\n".join([*lines, "}"])

    def _if(self, lines, scope, counters, depth):
        results = [self._name() for _ in range(self._rng.integers(1, 3))]
        condition = self._add(lines, self._pick(["Not(p)", "Or(p, q)", *(f"Less({i}, stop)" for i in counters)]))
        bodies = (self._body([*scope], counters, depth, len(results)) for _ in range(2))
        then, otherwise = (self._graph([], _states(outputs), inner) for inner, outputs in bodies)
        lines.append(f"{', '.join(results)} = If({condition}) <then_branch = {then}, else_branch = {otherwise}>")
        scope += results

    def _loop(self, lines, scope, counters, depth):
        counter, going = self._name(), self._name()
        controls, exits = self._pick([('n, ""', False), ('three, ""', False), ("n, go", False), ("n, go", True)])
        controls = self._pick([controls, "never, go", '"", go']) if exits else controls
        carried, finals = ([self._name() for _ in range(count)] for count in [self._rng.integers(1, 4)] * 2)
        # A stack of unknown length would make the shapes of a body around it change.
        stacks = [self._name() for _ in range(self._rng.integers(3) if depth == 0 or "go" not in controls else 0)]
        indices = [*counters, counter] if controls.startswith("n,") else counters
        inner, outputs = self._body([*scope, *carried], indices, depth, len(carried) + len(stacks))
        goes_on = self._add(inner, f"Less({counter}, stop)" if exits else f"Identity({going})")
        inputs = [f"int64 {counter}", f"bool {going}", *_states(carried)]
        body = self._graph(inputs, [f"bool {goes_on}", *_states(outputs)], inner)
        initial = ", ".join(self._pick(scope) for _ in carried)
        lines.append(f"{', '.join(finals + stacks)} = Loop({controls}, {initial}) <body = {body}>")
        self._use(lines, scope, finals, dict.fromkeys(stacks, 0), depth)

    def _scan(self, lines, scope, counters, depth):
        carried, finals = ([self._name() for _ in range(count)] for count in [self._rng.integers(3)] * 2)
        scanned = [self._pick([("xs", 0), ("sx", 1), ("sx", -2)]) for _ in range(self._rng.integers(1, 3))]
        stacks = {self._name(): int(self._rng.integers(2)) for _ in range(self._rng.integers(1, 3))}
        rows = [self._name() for _ in scanned]
        inner, outputs = self._body([*scope, *carried, *rows], counters, depth, len(carried) + len(stacks))
        attributes = {
            "num_scan_inputs": len(scanned),
            "scan_input_axes": [axis for _, axis in scanned],
            "scan_input_directions": self._rng.integers(2, size=len(scanned)).tolist(),
            "scan_output_axes": list(stacks.values()),
            "scan_output_directions": self._rng.integers(2, size=len(stacks)).tolist(),
            "body": self._graph(_states(carried + rows), _states(outputs), inner),
        }
        operands = ", ".join([*(self._pick(scope) for _ in carried), *(name for name, _ in scanned)])
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        lines.append(f"{', '.join([*finals, *stacks])} = Scan({operands}) <{listed}>")
        self._use(lines, scope, finals, stacks, depth)

    def _use(self, lines, scope, finals, stacks, depth):
        scope += finals
        for stack, axis in stacks.items():
            scope.append(self._add(lines, f"ReduceSum<keepdims=0>({stack}, {('zeros', 'ones')[axis]})"))
            if depth == 0 and self._rng.random() < 0.7:
                self._outputs.append(f"float[?, ?, ?] {stack}")


def _states(names):
    return [f"{STATE} {name}" for name in names]
