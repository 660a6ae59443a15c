import numpy as np
import onnx.parser

import clika_core as clika
from clika_core.conformance import Settings
from clika_core.conformance.pytest_plugin import for_each_case

pytest_plugins = ["clika_core.conformance.pytest_plugin"]


@for_each_case(Settings(device="toy"))
def test_conformance(check_case):
    check_case()


@for_each_case(Settings(device="toy", cpu_fallback=True), suites=["field"])
def test_what_the_device_lacks_is_right_on_the_cpu(check_case):
    check_case()


def test_a_small_network_runs_wholly_on_the_device():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        network (float[N,2] x) => (float[N,3] y) <float[2,3] w = {1, 2, 3, -4, 5, -6}, float two = {2}> {
            sums = MatMul(x, w)
            active = Relu(sums)
            y = Pow(active, two)
        }""")
    with clika.load(model, "toy", cpu_fallback=False) as graph:
        assert [node.kernel for node in graph.placement_report()] == ["toy:MatMul", "toy:Relu", "toy:Mul"]
        assert graph.run([np.float32([[1, 1], [1, 0]])])[0].tolist() == [[0, 49, 0], [1, 4, 9]]
