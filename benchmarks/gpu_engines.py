"""One engine's process for gpu_check.py: python gpu_engines.py FOLDER DEVICE ENGINE MODEL...

Inputs and outputs stay in device memory, and each run is waited for. PyTorch has its default settings, under which
its convolutions, unlike its matrix products, may use TF32.
"""

import functools
import io
import json
import statistics
import sys
import time
from pathlib import Path

import gpu_models
import numpy as np
import torch

WARM_UP_RUNS = 5
SECONDS = 1.0


def exported(module, inputs):
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, opset_version=17, dynamo=False)
    return file.getvalue()


def clika(module, inputs, device, precision="exact"):
    """Like the other engines, gives the function that runs once, and the one that fetches the first output."""
    import clika_core

    graph = clika_core.load(exported(module, inputs), device, precision=precision, cpu_fallback=False)
    given = [graph.device.upload(x.numpy()) for x in inputs]

    def run():
        outputs = graph.run(given)
        graph.device.synchronize()
        return outputs

    return run, lambda outputs: graph.device.download(outputs[0])


def pytorch(module, inputs, device, compiled=False):
    place = device if device.startswith("cuda") else "cpu"
    module, given = module.to(place), [x.to(place) for x in inputs]
    function = torch.compile(module, mode="reduce-overhead") if compiled else module

    @torch.no_grad()
    def run():
        outputs = function(*given)
        if place != "cpu":
            torch.cuda.synchronize(place)
        return outputs

    return run, lambda outputs: first(outputs).cpu().numpy()


def onnxruntime(module, inputs, device):
    import onnxruntime as ort

    place, index = ("cuda", int(device.partition(":")[2] or 0)) if device.startswith("cuda") else ("cpu", 0)
    provider = f"{place.upper()}ExecutionProvider"
    if provider not in ort.get_available_providers():
        return None
    session = ort.InferenceSession(exported(module, inputs), providers=[(provider, {"device_id": index})])
    assert provider in session.get_providers(), f"{provider} failed to load"
    binding = session.io_binding()
    for spec, x in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(spec.name, ort.OrtValue.ortvalue_from_numpy(x.numpy(), place, index))
    for spec in session.get_outputs():
        binding.bind_output(spec.name, place, index)
    return lambda: session.run_with_iobinding(binding), lambda _: binding.copy_outputs_to_cpu()[0]


ENGINES = {
    "clika": clika,
    "clika-tf32": functools.partial(clika, precision="tf32"),
    "torch-eager": pytorch,
    "torch-compiled": functools.partial(pytorch, compiled=True),
    "onnxruntime": onnxruntime,
}


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def prepare(engine, name, device):
    """The function to time, and its error relative to the largest output of PyTorch on the CPU."""
    module, inputs = gpu_models.build(name)
    expected = first(module(*inputs)).numpy()
    if not (functions := ENGINES[engine](module, inputs, device)):
        return None
    run, fetch = functions
    for _ in range(WARM_UP_RUNS):
        run()
    return run, float(np.abs(fetch(run()) - expected).max() / np.abs(expected).max())


def milliseconds(run):
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main(folder, device, engine, *models):
    prepared = {name: entry for name in models if (entry := prepare(engine, name, device))}
    Path(folder, f"{engine}.ready").touch()
    sys.stdin.read()
    figures = {name: {"ms": milliseconds(run), "error": error} for name, (run, error) in prepared.items()}
    Path(folder, f"{engine}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
