"""Caches that release 0.1.0 pickled name their class by this module."""

from ds_ops.cache.dynamic import KVCache

__all__ = ["KVCache"]
