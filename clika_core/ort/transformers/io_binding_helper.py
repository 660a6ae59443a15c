"""`TypeHelper`, the same class under either package name."""

from clika_core.ort._type_helper import TypeHelper

__all__ = ["TypeHelper"]
