"""Puts csrc/ inside the installed package. Nothing is compiled at install time: the first import does that."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ds_ops", "ds_ops.*"]), "ds_ops.csrc"],
    package_dir={"ds_ops.csrc": "csrc"},
    package_data={"ds_ops": ["py.typed"], "ds_ops.csrc": ["**/*.cu", "**/*.cuh", "**/*.cpp", "**/*.h"]},
)
