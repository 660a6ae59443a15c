"""Pack, Unpack and DequantizePacked."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support.single_node import NEWEST_OPSET, Call, i64, whole

import clika_core as clika
from clika_cpu.kernels.gguf import FORMATS

pytestmark = pytest.mark.skipif(NEWEST_OPSET < 29, reason="the installed onnx is older than these operators")


def reference(call):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(call.model()).run(None, call.feeds)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_every_block_format_decodes_exactly(name):
    block = FORMATS[name]
    payload = whole(0, 255, 1030 * block.layout.itemsize, dtype=np.uint8)
    call = Call("DequantizePacked", payload, format=name, shape=[515, 2 * block.elements], opset=29)
    np.testing.assert_array_equal(call.run()[0], reference(call), strict=True)


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize("coding", [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 22}])
@pytest.mark.parametrize("shape", [(2, 47, 3), (0, 5, 1), (2, 0, 3)])
def test_unpack_undoes_pack(word, coding, shape):
    codes = whole(0, coding.get("radix", 8) - 1, *shape, dtype=np.uint8)
    packing = Call("Pack", codes, axis=1, output_type=word, opset=29, **coding)
    (packed,) = packing.run()
    np.testing.assert_array_equal(packed, reference(packing), strict=True)
    (unpacked,) = Call("Unpack", packed, i64(shape[1]), axis=1, opset=29, **coding).run()
    np.testing.assert_array_equal(unpacked, codes, strict=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (Call("Pack", np.array([8], np.uint8), bits=3, opset=29), "below 8"),
        (Call("Unpack", np.array([1], np.uint8), i64(3), bits=3, opset=29), "3 codes"),
        (Call("Unpack", np.array([243], np.uint8), i64(5), radix=3, group_size=5, opset=29), "243"),
        (Call("DequantizePacked", np.zeros(17, np.uint8), format="gguf:q4_0", shape=[32], opset=29), "payload"),
    ],
    ids=str,
)
def test_bad_payloads_are_refused(call, cause):
    with pytest.raises(clika.ClikaError, match=cause):
        call.run()
