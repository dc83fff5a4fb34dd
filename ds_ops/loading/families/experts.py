"""The families whose MLPs are mixtures of experts."""

from ds_ops.loading.family import Family

WITH_EXPERTS: dict[str, Family] = {}
