"""hcomm builds its compiled modules wherever it is installed from, and then works with no checkout."""

import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

BUILD_DEADLINE_S = 600
pytestmark = pytest.mark.timeout(2 * BUILD_DEADLINE_S)

CHECKOUT = Path(__file__).parents[2]
PACKAGES = {
    "hcomm": "client/hcomm",
    "hcomm_torch_plugin": "client/hcomm_torch_plugin",
    "hcomm_service": "hcomm_service",
    "hcomm_proto": "proto/hcomm_proto",
}
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
MODULE_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")

PROGRAM = """
import sys, numpy, hcomm, hcomm_proto, hcomm_service
assert all(package.__file__.startswith(sys.prefix) for package in (hcomm, hcomm_proto, hcomm_service))
with hcomm.init() as comm:
    for dtype in ("int64", "float32", "float16"):
        for length in (2, 1 << 20):
            assert (comm.all_reduce(numpy.full(length, comm.rank + 1, dtype)) == 3).all()
    print(comm.all_reduce(numpy.array([1, 10]) * (comm.rank + 1)))
"""
# The mnemonics that came after SSE2 and that a compiler may choose by itself. Those of AVX all begin with v. tzcnt is
# absent because older CPUs read it as bsf, and compilers count on that.
NEWER_INSTRUCTION = re.compile(
    r"v.*|k(mov|and|or|xor|xnor|not|test|shift|unpck).*|popcnt|lzcnt|movbe|andn|bextr|bls[ir]|blsmsk|bzhi|mulx|pdep|pext"
    r"|rorx|s[ah][lr]x|crc32.?|cmpxchg16b|addsubp.|h(add|sub)p.|movddup|movs[hl]dup|lddqu|fisttp.*|pabs.|palignr|pshufb"
    r"|ph(add|sub).*|pmaddubsw|pmulhrsw|psign.|p?blend.*|dpp.|(insert|extract)ps|p(insr|extr)[bdq]|movntdqa|packusdw"
    r"|pcmp(eq|gt)q|p(min|max)(s[bd]|u[wd])|pmov[sz]x.*|pmul(dq|ld)|ptest|round[ps][sd]"
)
# A function that is chosen at run time has the instructions that it needs in its name.
CHOSEN_AT_RUN_TIME = re.compile("avx")

only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this test is about x86-64")


def attempt(*command, cwd=None, **variables):
    # A git hook's variables would point git at the checkout's own repository, and `make test` would pass on its own.
    dropped = ("GIT_", "PYTHONPATH", "MAKE", "MFLAGS")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | variables
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=BUILD_DEADLINE_S)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this test needs {what}")


def copy_top_files(destination):
    for file in CHECKOUT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, destination)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree's sources as they are now."""
    path = tmp_path_factory.mktemp("repository")
    for folder in PACKAGES.values():
        shutil.copytree(CHECKOUT / folder, path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    copy_top_files(path)
    return path


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """What `make wheel` gives. It builds from the sdist, so this tests the sdist too."""
    # A translation is used only if the sdist holds exactly the sources that it was made from.
    translations = tmp_path_factory.mktemp("translations")
    if (made := CHECKOUT / "build/translations").exists():
        shutil.copytree(made, translations, dirs_exist_ok=True)
    # --old-file keeps make from installing the copy into our own environment.
    options = f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.hcomm-dev-installed"
    run("make", "wheel", *options, cwd=repository, HCOMM_TRANSLATIONS=str(translations))
    [path] = repository.glob("dist/*.whl")
    return path


def install(requirement, folder, **variables):
    """Makes an environment with hcomm in it, and returns its bin directory."""
    environment = folder / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # This lends it our dependencies. The editable hcomm stays out, since .pth files do not nest.
    [site_packages] = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = [*OFFLINE, "--ignore-installed", "--no-compile"]
    run(environment / "bin/python", *PIP, "install", *options, requirement, **variables)
    return environment / "bin"


def assert_two_ranks_run(programs, folder, source=PROGRAM):
    (folder / "program.py").write_text(source)
    output = run(programs / "hcomm", "run", "-n", "2", "program.py", cwd=folder)
    assert sorted(output.splitlines()) == ["[0] [ 3 30]", "[1] [ 3 30]"]


def test_the_wheel_holds_every_source_file_and_a_module_for_each_pyx(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    sources = {
        f"{package}/{file.relative_to(repository / folder)}"
        for package, folder in PACKAGES.items()
        for file in (repository / folder).rglob("*")
        if file.is_file()
    }
    modules = {name.removesuffix(".pyx") + MODULE_SUFFIX for name in sources if name.endswith(".pyx")}
    assert modules
    assert held == sources | modules
    assert {f"{package}/py.typed" for package in PACKAGES} <= held
    assert any(name.endswith(".proto") for name in held)


def test_the_wheel_needs_no_newer_glibc_than_numpy_does(wheel):
    minor_versions = re.findall(rf"manylinux_2_(\d+)_{platform.machine()}", wheel.name)
    assert minor_versions, wheel.name
    assert min(map(int, minor_versions)) <= 27


@only_on_x86
def test_only_code_that_is_chosen_at_run_time_needs_more_than_baseline_x86_64(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    newer = {}
    for module in tmp_path.rglob("*.so"):
        listing = run("objdump", "--disassemble", "--no-show-raw-insn", "--no-addresses", module)
        for function, body in re.findall(r"^<(.+)>:\n((?:\t.*\n)*)", listing, re.MULTILINE):
            mnemonics = set(re.findall(r"^\t(?:lock )?(\w+)", body, re.MULTILINE))
            if found := set(filter(NEWER_INSTRUCTION.fullmatch, mnemonics)):
                newer[function] = found
    assert newer, "not even the vector kernels were found"
    assert {function: found for function, found in newer.items() if not CHOSEN_AT_RUN_TIME.search(function)} == {}


def test_two_ranks_run_from_the_wheel(wheel, tmp_path):
    assert_two_ranks_run(install(wheel, tmp_path), tmp_path)


@only_on_x86
def test_two_ranks_run_from_the_wheel_on_a_cpu_without_avx(wheel, tmp_path):
    qemu = shutil.which("qemu-x86_64")
    require(qemu, "qemu-x86_64, from the package qemu-user")
    # Nehalem, of 2008, is the oldest CPU that NumPy's own wheels run on.
    # -U unsets a variable. With this one, a host can force NumPy's BLAS to use instructions that only its own CPU has.
    command = [qemu, "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE"]
    emulated = f"import os, sys; os.execv({qemu!r}, [*{command!r}, sys.executable, '-c', {PROGRAM!r}])"
    assert_two_ranks_run(install(wheel, tmp_path), tmp_path, emulated)


@pytest.fixture
def miniature(tmp_path):
    """Our build files around two tiny modules. `user` reaches a header through another package's .pxd file."""
    copy_top_files(tmp_path)
    files = {f"{folder}/__init__.py": "" for folder in PACKAGES.values()} | {
        "proto/hcomm_proto/inner.h": "#define INNER 1\n",
        "proto/hcomm_proto/outer.h": '#include "inner.h"\n',
        "proto/hcomm_proto/shared.pxd": 'cdef extern from "outer.h":\n    int INNER\ncdef enum:\n    SHARED = 1\n',
        "hcomm_service/user.pyx": "from hcomm_proto.shared cimport INNER, SHARED\nprint(INNER, SHARED, 1)\n",
        "client/hcomm/bystander.pyx": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def build_in_place(folder):
    """Returns the names of the modules that were built."""
    output = run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=folder, HCOMM_CFLAGS="-O0")
    return set(re.findall(r"building '(.+)' extension", output))


def test_an_edit_rebuilds_the_modules_that_it_affects_and_no_others(miniature):
    assert build_in_place(miniature) == {"hcomm_service.user", "hcomm.bystander"}
    assert build_in_place(miniature) == set()
    for name, old, new, printed in [
        ("proto/hcomm_proto/inner.h", "INNER 1", "INNER 2", "2 1 1\n"),
        ("proto/hcomm_proto/shared.pxd", "SHARED = 1", "SHARED = 2", "2 2 1\n"),
        ("hcomm_service/user.pyx", ", 1)", ", 2)", "2 2 2\n"),
    ]:
        (miniature / name).write_text((miniature / name).read_text().replace(old, new))
        assert build_in_place(miniature) == {"hcomm_service.user"}
        assert run(sys.executable, "-c", "import hcomm_service.user", cwd=miniature) == printed

    (miniature / "client/hcomm/bystander.pyx").unlink()
    assert build_in_place(miniature) == set()
    assert [module.name for module in miniature.rglob("*.so")] == [f"user{MODULE_SUFFIX}"]


def test_lint_fails_on_cythons_remarks_even_if_the_build_has_already_shown_them(miniature):
    lint = sys.executable, "setup.py", "lint_cython"
    run(*lint, cwd=miniature)
    (miniature / "client/hcomm/bystander.pyx").write_text("def f():\n    cdef int idle\n")
    build_in_place(miniature)
    result = attempt(*lint, cwd=miniature)
    assert result.returncode
    assert "Unused entry 'idle'" in result.stderr


def test_an_editable_install_uses_the_modules_that_are_already_built(miniature, tmp_path_factory):
    build_in_place(miniature)
    built = {module: module.stat().st_mtime_ns for module in miniature.rglob("*.so")}
    elsewhere = tmp_path_factory.mktemp("editable")
    programs = install(f"--editable={miniature}", elsewhere)
    assert run(programs / "python", "-c", "import hcomm_service.user", cwd=elsewhere) == "1 1 1\n"
    assert {module: module.stat().st_mtime_ns for module in built} == built


def test_pip_builds_the_modules_from_a_git_url(miniature, tmp_path_factory):
    """pip clones it, and then builds it as it does any directory. The image's test builds the whole of hcomm so."""
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Sources"]):
        run("git", *identity, *command, cwd=miniature)
    elsewhere = tmp_path_factory.mktemp("from-git")
    programs = install(f"git+{miniature.as_uri()}", elsewhere, HCOMM_CFLAGS="-O0")
    assert run(programs / "python", "-c", "import hcomm_service.user", cwd=elsewhere) == "1 1 1\n"


def test_without_a_compiler_pip_says_what_to_install(miniature):
    result = attempt(sys.executable, *PIP, "wheel", *OFFLINE, ".", cwd=miniature, PATH=str(miniature), CC="gcc")
    assert result.returncode
    assert "needs a C compiler (gcc was not found)." in result.stderr
    assert "apt-get install gcc libc6-dev\n" in result.stderr


def test_without_pythons_headers_pip_says_what_to_install(miniature):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(shutil.which("unshare") and not attempt(*unshare, "true").returncode, "mount namespaces")
    hiding = [*unshare, "sh", "-c", 'mount -t tmpfs empty "$0" && exec "$@"', sysconfig.get_path("include")]
    result = attempt(*hiding, sys.executable, *PIP, "wheel", *OFFLINE, ".", cwd=miniature)
    assert result.returncode
    assert "needs Python's headers" in result.stderr
    assert f"apt-get install python{sysconfig.get_python_version()}-dev\n" in result.stderr
