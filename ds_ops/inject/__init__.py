"""Routes DeepSpeed's kernel injection to ds_ops, and reports on the result."""

from ds_ops.inject.engine import install, uninstall
from ds_ops.inject.reporting import report

__all__ = ["install", "report", "uninstall"]
