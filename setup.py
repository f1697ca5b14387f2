"""Builds the compiled modules. Everything else about the package is in pyproject.toml.

Every .pyx file in the packages becomes a module. `python setup.py build_ext --inplace` builds those that are out of
date. Flags in the variable HCOMM_CFLAGS are given last to the compiler and the linker, so they override ours.
"""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

# Each directory that holds top-level packages, and the one package in it that is ours.
PACKAGES = {"proto": "hcomm_proto", ".": "hcomm_service", "client": "hcomm"}
DIRECTIVES = "language_level=3,cdivision=True,auto_pickle=False,autotestdict=False"
# A fused multiply-add would round differently from NumPy, and from one machine to the next.
C_FLAGS = ["-O2", "-g0", "-ffp-contract=off"]
EXTRA_FLAGS = shlex.split(os.environ.get("HCOMM_CFLAGS", ""))
# Cython and the C compiler each list here the files that they read for a module.
INPUT_LISTS = Path("build/inputs")


def find(*patterns):
    folders = [Path(root, package) for root, package in PACKAGES.items()]
    return sorted(path for folder in folders for pattern in patterns for path in folder.rglob(pattern))


def extension(name, source):
    # A .pxd file may name a header that lies beside it, and be cimported from another folder.
    header_folders = dict.fromkeys(path.parent for path in [source, *find("*.h")])
    return Extension(
        name,
        [str(source)],
        include_dirs=[*PACKAGES, np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("_GNU_SOURCE", "1")],
        extra_compile_args=[*(f"-iquote{folder}" for folder in header_folders), *C_FLAGS, *EXTRA_FLAGS],
        extra_link_args=EXTRA_FLAGS,
    )


def input_lists(ext):
    return [INPUT_LISTS / f"{ext.name}.{tool}" for tool in ("cython", "cc")]


def inputs(ext):
    """The project's files that a module is built from.

    Cython's and NumPy's own files do not count. They are new in each new environment, and so environments that share
    a checkout would rebuild each other's work.
    """
    source = Path(ext.sources[0])
    shared = find("*.pxd", "*.pxi", "*.h")
    if all(path.exists() for path in input_lists(ext)):
        names = {Path(word).name for path in input_lists(ext) for word in path.read_text().split()}
        shared = [path for path in shared if path.name in names or path.stem == source.stem]
    return [Path("setup.py"), source, *shared]


class BuildExt(build_ext):
    """Translates and compiles the modules that are out of date, one on each core."""

    def run(self):
        self.parallel = self.parallel or len(os.sched_getaffinity(0))
        INPUT_LISTS.mkdir(parents=True, exist_ok=True)
        with (INPUT_LISTS / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # `make test` and `make bench` may start together.
            # We skip setuptools' own run(). It builds elsewhere and copies the modules into place, and for an
            # editable install it starts from an empty folder each time.
            super(build_ext, self).run()

    def build_extensions(self):
        self.remove_orphans()
        outdated = [ext for ext in self.extensions if self.force or self.is_outdated(ext)]
        if outdated:
            self.check_tools()
            self.force = self.compiler.force = True
            # The longest go first, so that no core is left with one at the end.
            outdated.sort(key=lambda ext: os.path.getsize(ext.sources[0]), reverse=True)
            every, self.extensions = self.extensions, outdated
            super().build_extensions()
            self.extensions = every

    def build_extension(self, ext):
        started = time.time()
        [source] = ext.sources
        sys.stderr.write(f"Compiling {source}\n")
        cython_list, cc_list = input_lists(ext)
        c_file = Path(self.build_temp, f"{ext.name}.c")
        c_file.parent.mkdir(parents=True, exist_ok=True)
        options = ["--depfile", "--module-name", ext.name, "-X", DIRECTIVES, *(f"-I{root}" for root in PACKAGES)]
        if subprocess.run([sys.executable, "-m", "cython", *options, "-o", c_file, source]).returncode:
            raise CompileError(f"Cython could not translate {source}")
        shutil.move(f"{c_file}.dep", cython_list)
        ext.sources = [str(c_file)]
        ext.extra_compile_args += ["-MMD", "-MF", str(cc_list)]
        super().build_extension(ext)
        ext.sources = [source]
        # A file that was saved while the compiler ran must count as newer than the module.
        os.utime(self.get_ext_fullpath(ext.name), (started, started))

    def is_outdated(self, ext):
        module = Path(self.get_ext_fullpath(ext.name))
        return not module.exists() or any(path.stat().st_mtime > module.stat().st_mtime for path in inputs(ext))

    def remove_orphans(self):
        """Python would still import a module whose .pyx file is gone, even in place of a new .py file."""
        pattern = f"*{sysconfig.get_config_var('EXT_SUFFIX')}"
        wanted = {Path(self.get_ext_fullpath(ext.name)).resolve() for ext in self.extensions}
        for module in find(pattern) if self.inplace else Path(self.build_lib).rglob(pattern):
            if module.resolve() not in wanted:
                module.unlink()

    def check_tools(self):
        version = sysconfig.get_python_version()
        compiler = self.compiler.compiler_so[0]
        faults, debian, fedora = [], [], []
        if not shutil.which(compiler):
            faults.append(f"a C compiler ({compiler} was not found)")
            debian += ["gcc", "libc6-dev"]
            fedora += ["gcc"]
        if not any(Path(folder, "Python.h").exists() for folder in self.include_dirs):
            faults.append(f"Python's headers (there is no Python.h in {sysconfig.get_path('include')})")
            debian += [f"python{version}-dev"]
            fedora += [f"python{version}-devel"]
        if faults:
            raise PlatformError(
                f"hcomm has compiled modules, and building them needs {' and '.join(faults)}.\n"
                f"  On Debian or Ubuntu: apt-get install {' '.join(debian)}\n"
                f"  On Fedora or RHEL:   dnf install {' '.join(fedora)}"
            )


setup(
    ext_modules=[
        extension(".".join(source.relative_to(root).with_suffix("").parts), source)
        for root, package in PACKAGES.items()
        for source in sorted(Path(root, package).rglob("*.pyx"))
    ],
    cmdclass={"build_ext": BuildExt},
)
