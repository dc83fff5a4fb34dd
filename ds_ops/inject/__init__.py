"""Routes DeepSpeed's kernel injection to ds_ops, and reports on the result."""

from ds_ops.inject import injected_engine, old_pickles, wrapping
from ds_ops.inject.attention import continuous_batching
from ds_ops.inject.engine import install, uninstall
from ds_ops.inject.reporting import report

__all__ = ["install", "report", "uninstall"]

# At import, so that they also serve an unpickled model. None of them changes how an untouched model behaves.
continuous_batching.register()
injected_engine.register_peft_hook()
old_pickles.register()
wrapping.register_shallow_copy()
