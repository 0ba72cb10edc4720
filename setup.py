"""What pyproject.toml can't express: `configs/` ships as `bitnet_jax/presets/`, and the native kernels' builds."""

import copy
import os
import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("bitnet_jax/backends/kernels/csrc")
FLAGS = "-std=c++17 -O3 -g0 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fvisibility=hidden -pthread"
AVX2 = "-mavx2 -mfma"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni"
X86 = {"avx512_bf16": f"{AVX512} -mavx512bf16", "avx512_vnni": AVX512, "avx_vnni": f"{AVX2} -mavxvnni", "avx2": AVX2}
if platform.system() == "Linux":
    X86["amx"] = f"{X86['avx512_bf16']} -mamx-tile -mamx-int8 -mamx-bf16"
ARM = {"neon": "-march=armv8.2-a+dotprod"}
# Without a compiler the package still installs, and runs on XLA's own code. A wheel must have everything.
OPTIONS = {"optional": not os.environ.get("BITNET_JAX_REQUIRE_KERNELS"), "py_limited_api": True}


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, extension: Extension) -> None:
        # A universal2 Python would compile every variant for both of Apple's architectures.
        if "universal" in sysconfig.get_platform():
            extension.extra_compile_args += ["-arch", platform.machine()]
            extension.extra_link_args += ["-arch", platform.machine()]
        # The variants have one source file, so each needs a folder of its own for the object file.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


def kernel_libraries() -> list[Extension]:
    """One for each instruction set. They are loaded through ctypes, so one wheel serves every Python."""
    variants = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {}) | {"portable": ""}
    return [
        Extension(
            f"bitnet_jax.backends.kernels._{name}",
            sources=[str(SOURCES / "library.cc")],
            depends=[str(path) for path in sorted(SOURCES.glob("*.h"))],
            extra_compile_args=[*FLAGS.split(), *flags.split(), "-Wno-uninitialized", "-Wno-psabi"],
            extra_link_args=["-pthread"],
            **OPTIONS,
        )
        for name, flags in variants.items()
    ]


encoder = Extension("bitnet_jax.data.tokenizers._merge", ["bitnet_jax/data/tokenizers/merge.c"], **OPTIONS)
code = find_namespace_packages(include=["bitnet_jax*", "experiments*"], exclude=["*.__pycache__", "*.egg-info"])
presets = [f"bitnet_jax.presets.{name}" for name in find_namespace_packages("configs")]

setup(
    packages=[*code, "bitnet_jax.presets", *presets],
    package_dir={"bitnet_jax.presets": "configs"},
    package_data={"": ["*.yaml", "*.ipynb", "py.typed", "*.h", "*.c", "*.cc"]},
    ext_modules=[*kernel_libraries(), encoder],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    cmdclass={"build_ext": BuildKernels},
)
