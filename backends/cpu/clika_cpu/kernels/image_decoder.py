"""ImageDecoder, through Pillow."""

import importlib.util
import io

import numpy as np

from clika_core.backend import Array, Node
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.registry import kernel

# Those that ONNX names. Pillow's other decoders, some of which start outside programs, stay out of an input's reach.
FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


def _lacks_pillow(node: Node) -> str | None:
    return None if importlib.util.find_spec("PIL") else "it needs Pillow: pip install pillow"


@kernel("ImageDecoder", declines=_lacks_pillow)
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    from PIL import Image

    require_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    mode = "L" if pixel_format == "Grayscale" else "RGB"
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=FORMATS) as image:
            # Pillow's conversion would clip 16-bit grey levels instead of scaling them.
            narrow = Image.fromarray((np.array(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image
            pixels = np.atleast_3d(np.array(narrow.convert(mode)))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, len(mode)), np.uint8)  # ONNX's answer to a stream that cannot be decoded
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
