"""Builds the C programs in native/ for a CPU that this machine may not have, and runs them in an emulator.

Each function takes the name of a program's source file and a folder to work in, and returns what the program printed.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NATIVE = Path(__file__).parent / "native"
# As setup.py compiles the modules, and with warnings as errors.
C_FLAGS = ["-O2", "-ffp-contract=off", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"]
INCLUDES = [f"-I{ROOT / folder}" for folder in ("proto", ".", "client")]
TIMEOUT_SECONDS = 120

LOAD_ADDRESS = 0x100000
BOCHS_CONFIG = f"""
cpu: model=corei7_skylake_x, reset_on_triple_fault=0
megs: 128
romimage: file=rom.bin
optramimage1: file=ram.bin, address={LOAD_ADDRESS:#x}
display_library: term
sound: driver=dummy
port_e9_hack: enabled=1
panic: action=fatal
"""


def _require(is_there, debian_packages):
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this test needs {debian_packages}")


def _run(command, folder, *, check=True):
    # `make sanitize` preloads AddressSanitizer, which these tools were not built for. Bochs needs a terminal's name.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | {"TERM": "vt100"}
    done = subprocess.run(
        command,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    assert not (check and done.returncode), f"{command[0]} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def run_on_aarch64(source_name, folder, *arguments):
    """Runs the program under qemu-user. It may use threads and Linux's system calls, and must exit with status 0."""
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    has_tools = shutil.which(compiler) and shutil.which(emulator)
    has_libc = has_tools and _run([compiler, "-print-file-name=libc.a"], folder).stdout.startswith("/")
    _require(has_libc, "gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    _run([compiler, *C_FLAGS, *INCLUDES, "-static", "-pthread", NATIVE / source_name, "-o", "program"], folder)
    return _run([emulator, "program", *arguments], folder).stdout


def run_with_avx512(source_name, folder):
    """Runs the program in Bochs, since QEMU has no AVX-512. It has only the library in native/bare_metal.c."""
    compiler, objcopy = "x86_64-linux-gnu-gcc", "x86_64-linux-gnu-objcopy"
    has_tools = all(map(shutil.which, (compiler, objcopy, "bochs")))
    has_display = any(Path("/usr/lib").glob("*/bochs/plugins/libbx_term_gui.so"))
    _require(has_tools and has_display, "gcc for x86-64, bochs and bochs-term")

    sources = [NATIVE / name for name in ("bare_metal.S", "bare_metal.c", source_name)]
    bare = ["-nostdlib", "-static", "-no-pie", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    layout = f"-Wl,--section-start=.boot={LOAD_ADDRESS:#x},-Ttext={LOAD_ADDRESS + 4096:#x},--build-id=none"
    _run([compiler, *C_FLAGS, *INCLUDES, *bare, layout, *sources, "-lgcc", "-o", "program"], folder)
    for image, sections in {"rom.bin": [".rom"], "ram.bin": [".boot", ".text", ".rodata", ".data*", ".got*"]}.items():
        selection = [f"--only-section={section}" for section in sections]
        _run([objcopy, "--output-target=binary", *selection, "program", image], folder)

    (folder / "bochsrc").write_text(BOCHS_CONFIG)
    (folder / "debugger_commands").write_text("continue\nquit\n")  # Debian's Bochs starts in its debugger.
    # Bochs exits with status 1 even when the program asks it to end.
    done = _run(["bochs", "-q", "-f", "bochsrc", "-rc", "debugger_commands"], folder, check=False)
    assert "shutdown requested" in done.stderr, f"main() did not return:\n{done.stdout}{done.stderr}"
    return done.stdout
