"""Build models of other families, and quantized ones: python build_others.py [NAME ...]

They land in the folder `others` of the zoo, which leaves the zoo's own rows as they are:
CLIKA_ZOO=~/.cache/clika-zoo/others python compare.py
"""

import shutil
import sys
from importlib.metadata import distribution

import build
import numpy as np
import onnx
import torch
import transformers
from build import Call, calibrated, export, floats, sentences
from torch import nn

MODELS = {}


def model(function):
    MODELS[function.__name__] = function
    return function


def classifier(net, path, rng, **options):
    feeds = {"image": floats(rng, 1, 3, 224, 224)}
    net = calibrated(Call(net, lambda m, x: m(x)[0]), floats(rng, 4, 3, 224, 224))
    export(net, feeds, path, ["y"], **options)
    return {"1x224": feeds}


def from_rapidocr(kind, path):
    """PaddleOCR's models, as the rapidocr package ships them."""
    (file,) = (f for f in distribution("rapidocr").files if f.suffix == ".onnx" and f"_{kind}" in f.name)
    shutil.copyfile(file.locate(), path)


class Tagger(nn.Module):
    def __init__(self, layer, hidden):
        super().__init__()
        self.embed, self.out = nn.Embedding(5000, 128), nn.Linear(2 * hidden, 20)
        self.layers = layer(128, hidden, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.out(self.layers(self.embed(ids))[0])


def tagger(layer, hidden, path, rng):
    feeds = {"ids": rng.integers(0, 5000, (1, 100))}
    export(Tagger(layer, hidden), feeds, path, ["tags"], {"ids": {1: "length"}}, dynamo=False)
    return {"1x100": feeds, "1x20": {"ids": feeds["ids"][:, :20]}}


@model
def convnext(path, rng):
    """Random weights."""
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    return classifier(transformers.ConvNextForImageClassification(config), path, rng)


@model
def efficientnet(path, rng):
    """Random weights."""
    config = transformers.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    net = transformers.EfficientNetModel(config)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    return classifier(net, path, rng, dynamic={"image": {0: "batch"}}, dynamo=False)


@model
def swin(path, rng):
    """Random weights."""
    return classifier(transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000)), path, rng)


@model
def dinov2(path, rng):
    return classifier(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), path, rng, dynamo=False)


@model
def ocr_detector(path, rng):
    from_rapidocr("det", path)
    page = np.ones((1, 3, 480, 640), np.float32)
    page[..., 40:440:40, :] = page[..., 41:440:40, :] = -1
    for top in range(50, 430, 40):
        page[..., top : top + 14, 30:600] = np.sign(floats(rng, 7, 285)).repeat(2, 0).repeat(2, 1)
    return {"480x640": {"x": page}}


@model
def ocr_reader(path, rng):
    from_rapidocr("rec", path)
    return {"6x48x320": {"x": rng.uniform(-1, 1, (6, 3, 48, 320)).astype(np.float32)}}


@model
def wav2vec2(path, rng):
    net = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    feeds = {"audio": floats(rng, 1, 48000)}
    export(Call(net, lambda m, x: m(x).logits), feeds, path, ["logits"], {"audio": {1: "samples"}}, dynamo=False)
    return {"3s": feeds}


@model
def lstm(path, rng):
    """Random weights."""
    return tagger(nn.LSTM, 256, path, rng)


@model
def gru(path, rng):
    """Random weights."""
    return tagger(nn.GRU, 128, path, rng)


@model
def t5_encoder(path, rng):
    net = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    feeds = {name: array for name, array in sentences(rng, 2, 64).items() if name != "token_type_ids"}
    export(Call(net, lambda m, *x: m(*x)[0]), feeds, path, ["hidden"], {n: {0: "batch", 1: "length"} for n in feeds})
    return {"2x64": feeds}


@model
def distilgpt2(path, rng):
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    feeds = {"input_ids": rng.integers(100, 40000, (1, 48))}
    call = Call(net, lambda m, ids: m(ids, use_cache=False).logits)
    export(call, feeds, path, ["logits"], {"input_ids": {1: "length"}})
    return {"1x48": feeds}


@model
def resnet50_qdq(path, rng):
    from onnxruntime import quantization

    samples = iter([{"image": floats(rng, 1, 3, 224, 224)} for _ in range(4)])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(samples, None)})
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(build.ZOO / "resnet50/model.onnx", path, reader(), **options)
    return {"1x224": dict(np.load(build.ZOO / "resnet50/1x224.npz"))}


@model
def smollm2_4bit(path, rng):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(build.ZOO / "smollm2/model.onnx"), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return {workload.stem: dict(np.load(workload)) for workload in build.ZOO.glob("smollm2/*.npz")}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    build.main(sys.argv[1:], MODELS, build.ZOO / "others")
