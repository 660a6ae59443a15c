import numpy as np
import pytest

import clika_core as clika
from clika_core.conformance import Settings
from clika_core.conformance.pytest_plugin import for_each_case

pytest_plugins = ["clika_core.conformance.pytest_plugin"]


@for_each_case(Settings(device="vendor"))
def test_conformance(check_case):
    check_case()


@for_each_case(Settings(device="vendor", cpu_fallback=True), suites=["field"])
def test_what_the_vendor_lacks_is_right_on_the_cpu(check_case):
    check_case()


def test_minilm_runs_wholly_in_the_vendor_s_compiler():
    pytest.importorskip("huggingface_hub")
    source = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    with clika.load(source, "vendor", cpu_fallback=False) as graph, clika.load(source) as reference:
        assert graph.placement_report().partitions == 1
        for shape in ((1, 16), (3, 7)):
            ids = np.random.default_rng(0).integers(1000, 20000, shape)
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            np.testing.assert_allclose(graph.run(feed)[0], reference.run(feed)[0], atol=1e-4)
