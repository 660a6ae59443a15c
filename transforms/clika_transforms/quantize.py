"""Quantization: static int8 from sample inputs, and dynamic int8 or 4 bits from the weights alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx.version_converter
import onnx_ir as ir

import clika_core as clika
from clika_core.backend import invalid, unsupported
from clika_core.transform import Transform, rewrite
from clika_transforms._qdq import Quantizer, Ranges
from clika_transforms._weight_formats import Blockwise, DynamicInt8
from clika_transforms._weight_layers import WeightFormat, WeightQuantizer
from clika_transforms.remove_dead_code import remove_dead_code

__all__ = ["calibrate", "int8_transform", "quantize"]

#: The first in which a DequantizeLinear may have a scale for each channel.
_PER_CHANNEL_OPSET = 13
_FORMATS = ("int8", "int8-dynamic", "int4")
_BLOCK_SIZES = (16, 32, 64, 128, 256)


def quantize(
    model: Any, samples: Iterable[Mapping[str, Any]] = (), *, to: str = "int8", block_size: int = 32
) -> clika.OnnxModel:
    """A quantized copy of an `OnnxModel`, or of a source that opens as one.

    `to="int8"` gives QDQ ONNX, calibrated on the samples, each a dict of inputs. "int8-dynamic" and "int4" quantize
    only weights, and need no samples. `block_size` 4-bit weights share a scale.
    """
    if to not in _FORMATS:
        raise invalid(f"the format must be one of {', '.join(_FORMATS)}, not {to!r}")
    if block_size not in _BLOCK_SIZES:
        raise invalid(f"the block size must be one of {', '.join(map(str, _BLOCK_SIZES))}, not {block_size!r}")
    if not isinstance(model, clika.OnnxModel):
        model = clika.OnnxModel.open(model)
    with model.compile() as graph:
        graph.optimize()
        optimized = clika.OnnxModel.from_graph(graph)
        if to == "int8":
            transform = int8_transform(calibrate(graph.finalize(), samples))
        else:
            transform = _weight_transform(Blockwise(block_size) if to == "int4" else DynamicInt8())
    with optimized.compile() as graph:
        # Folding would give an embedding its own copy of the weights that it shares with the output layer.
        others = graph.transforms if to == "int8" else [remove_dead_code]
        graph.transforms = [transform, *others]
        report = graph.optimize()
        if error := report.failures.get(transform.name):
            raise error
        if not report.changes[transform.name]:
            layers = "Conv, Gemm or MatMul" if to == "int8" else "Gemm or MatMul"
            raise invalid(
                f"nothing to quantize: expected a {layers} with constant float32 weights and a finite "
                "input, found none (weights that are listed among the graph's inputs are not constant)"
            )
        return clika.OnnxModel.from_graph(graph)


def calibrate(graph: clika.ModelGraph, samples: Iterable[Mapping[str, Any]]) -> dict[str, tuple[float, float]]:
    """The least and greatest element of each float value of a finalized graph, over all the samples."""
    if isinstance(samples, Mapping):
        raise invalid("samples must be an iterable of input dicts, found one dict; put it in a list")
    ranges: dict[str, tuple[float, float]] = {}
    count = 0
    for feeds in samples:
        count += 1
        graph.run(feeds, options=clika.ExecutionOptions(dump_minmax=True))
        for name, (low, high) in (graph.executor.minmax or {}).items():
            least, greatest = ranges.get(name, (low, high))
            ranges[name] = (min(least, low), max(greatest, high))
    if not count:
        raise invalid("calibration needs at least one sample, found none")
    return ranges


def int8_transform(ranges: Ranges) -> Transform:
    """The transform that quantizes the layers whose inputs are among `ranges`: {value name: (min, max)}."""

    def quantize_int8(model: ir.Model) -> bool:
        quantizer = Quantizer(ranges)
        if not any(map(quantizer.is_layer, model.graph)):
            return False
        if model.opset_imports[""] < _PER_CHANNEL_OPSET:
            _raise_opset(model)
        return rewrite(model, quantizer)

    return Transform(quantize_int8.__name__, quantize_int8)


def _weight_transform(form: WeightFormat) -> Transform:
    def quantize_weights(model: ir.Model) -> bool:
        if model.opset_imports.get("", 0) < form.least_opset:
            _raise_opset(model)
        return rewrite(model, WeightQuantizer(model, form), "Gather", "Gemm", "MatMul")

    return Transform(quantize_weights.__name__, quantize_weights)


def _raise_opset(model: ir.Model) -> None:
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # the converter would trust stale shapes
    try:
        converted = onnx.version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        wanted = f"opset {_PER_CHANNEL_OPSET}, and this model's opset {model.opset_imports['']} does not convert"
        raise unsupported(f"quantization needs {wanted}: {error}") from error
    model.graph = ir.from_proto(converted).graph
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(converted.opset_import, True))
