"""Compiles generated kernels with NVRTC, through the disk cache. It needs no GPU, and the kernels need no headers."""

from __future__ import annotations

from cupy.cuda import nvrtc

from clika_core.backend import DiskCache

_CACHE = DiskCache("cuda")


def compile_module(text: str, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90", or PTX for one such as "compute_90"."""
    # Only the products that the text fuses may skip a rounding.
    options = [f"-arch={architecture}", "--fmad=false", "--disable-warnings"]
    key = "\n".join([str(nvrtc.getVersion()), *options, text])
    if image := _CACHE.get(key):
        return image
    program = nvrtc.createProgram(text, "clika.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        image = nvrtc.getCUBIN(program) if architecture.startswith("sm_") else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
    _CACHE.put(key, image)
    return image
