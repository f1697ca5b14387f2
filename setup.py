"""Builds the compiled modules. Everything else about the package is in pyproject.toml.

Every .pyx file in the packages becomes a module. `python setup.py build_ext --inplace` builds those that are out of
date. Flags in the variable HCOMM_CFLAGS are given last to the compiler and the linker, so they override ours.
`python setup.py lint_cython` fails if Cython has anything to say of any module.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import Cython
import numpy as np
from setuptools import Command, Extension, setup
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
# Cython's output takes nearly half of a build's time, and is the same whatever the compiler and its flags. It is kept.
TRANSLATIONS = Path(os.environ.get("HCOMM_TRANSLATIONS") or "build/translations")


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


@contextmanager
def build_lock():
    """`make test` and `make bench` may start together."""
    INPUT_LISTS.mkdir(parents=True, exist_ok=True)
    with (INPUT_LISTS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def translate(ext):
    """Returns a module's C file and Cython's remarks on it. Cython runs unless it has translated the same sources."""
    [source] = ext.sources
    c_file, key_file, log_file = (TRANSLATIONS / f"{ext.name}.{suffix}" for suffix in ("c", "key", "log"))
    options = ["--depfile", "--module-name", ext.name, "-X", DIRECTIVES, "-Wextra", *(f"-I{root}" for root in PACKAGES)]
    texts = {str(path): path.read_bytes() for path in [Path(source), *find("*.pxd", "*.pxi")]}
    key = hashlib.sha256(repr([Cython.__version__, np.__version__, options, texts]).encode()).hexdigest()
    if not (key_file.exists() and key_file.read_text() == key):
        TRANSLATIONS.mkdir(parents=True, exist_ok=True)
        key_file.unlink(missing_ok=True)
        command = [sys.executable, "-m", "cython", *options, "-o", c_file, source]
        with log_file.open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                raise CompileError(f"Cython could not translate {source}:\n{log_file.read_text()}")
        if all(Path(name).read_bytes() == text for name, text in texts.items()):  # Unless one was saved meanwhile.
            key_file.write_text(key)
    return c_file, log_file.read_text()


class LintCython(Command):
    """Any remark fails it. -Werror would let hints pass, such as that a call takes the GIL to look for an exception."""

    user_options = []  # noqa: RUF012

    def initialize_options(self):
        pass

    def finalize_options(self):
        pass

    def run(self):
        with build_lock(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            if remarks := "".join(text for _, text in threads.map(translate, self.distribution.ext_modules)):
                raise CompileError(f"Cython has remarks:\n{remarks}")


class BuildExt(build_ext):
    """Translates and compiles the modules that are out of date, one on each core."""

    def run(self):
        self.parallel = self.parallel or len(os.sched_getaffinity(0))
        with build_lock():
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
        c_file, remarks = translate(ext)
        sys.stderr.write(remarks)
        shutil.copyfile(f"{c_file}.dep", cython_list)
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        ext.sources = [shutil.copy(c_file, self.build_temp)]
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
    cmdclass={"build_ext": BuildExt, "lint_cython": LintCython},
)
