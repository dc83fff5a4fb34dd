"""Compiles the binding and the kernel variants when they are first needed, and keeps them in a cache on disk."""

from ds_ops.jit.environment import backend
from ds_ops.jit.errors import Unavailable
from ds_ops.jit.loader import capability, extension, libraries, preload
from ds_ops.jit.variants import Variant

__all__ = ["Unavailable", "Variant", "backend", "capability", "extension", "libraries", "preload"]
