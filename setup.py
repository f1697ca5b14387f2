"""Builds the compiled modules. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup

# Each directory that holds top-level packages, and the one package in it that is ours.
PACKAGES = {"proto": "hcomm_proto", ".": "hcomm_service", "client": "hcomm"}
HEADERS = sorted(str(path) for root, package in PACKAGES.items() for path in Path(root, package).rglob("*.h"))
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False}

extensions = [
    Extension(
        ".".join(source.relative_to(root).with_suffix("").parts),
        [str(source)],
        depends=HEADERS,
        include_dirs=[*PACKAGES, np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        # A fused multiply-add would round differently from NumPy, and from one machine to the next.
        extra_compile_args=["-O2", "-g0", "-ffp-contract=off"],
    )
    for root, package in PACKAGES.items()
    for source in sorted(Path(root, package).rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, include_path=[*PACKAGES], build_dir="build/cython", compiler_directives=DIRECTIVES),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
