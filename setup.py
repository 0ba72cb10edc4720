"""The package list, which pyproject.toml can't express: `configs/` ships as `bitnet_jax/presets/`."""

from setuptools import find_namespace_packages, setup

code = find_namespace_packages(include=["bitnet_jax*", "experiments*"], exclude=["*.__pycache__", "*.egg-info"])
presets = [f"bitnet_jax.presets.{name}" for name in find_namespace_packages("configs")]

setup(
    packages=[*code, "bitnet_jax.presets", *presets],
    package_dir={"bitnet_jax.presets": "configs"},
    package_data={"": ["*.yaml", "py.typed"]},
)
