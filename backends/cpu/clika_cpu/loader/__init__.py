"""Loads and runs compiled images. A warm start imports this package, so it imports neither LLVM nor the generators."""

from clika_core.backend import LoadContext, Program, ProgramImage
from clika_cpu.loader.program import NativeProgram


def load(image: ProgramImage, context: LoadContext) -> Program:
    """The program of an image from either of the JIT's compilers."""
    if "frames" in image.contents:
        from clika_cpu.loader.framed import FramedProgram

        return FramedProgram(image, context)
    return NativeProgram(image, context)
