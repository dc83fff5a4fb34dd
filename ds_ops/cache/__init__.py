"""The state that outlives a call: stored keys and values, and the count of their tokens."""

from ds_ops.cache.context import InferenceContext
from ds_ops.cache.workspace import Workspace

__all__ = ["InferenceContext", "Workspace"]
