"""`python -m fuzz [TARGET ...] [--seconds 20]`. An input that fails is saved in build/fuzz/inputs."""

import argparse
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hcomm_proto", "hcomm_service", "ipaddress"]):
    from fuzz.targets import SEEDS

TARGETS = {target.__name__: target for target in SEEDS}


def fuzz(name, seconds):
    """Ends the process."""
    corpus = Path("build/fuzz/inputs", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[TARGETS[name]]):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-timeout=10", "-verbosity=0"]
    flags += ["-print_funcs=0", "-detect_leaks=0"]
    atheris.Setup([name, str(corpus), *flags, "-print_final_stats=1"], TARGETS[name])
    atheris.Fuzz()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)}; all by default")
parser.add_argument("--seconds", type=int, default=20, help="for each target")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - TARGETS.keys():
    parser.error(f"no target is called {unknown.pop()}; choose from {', '.join(TARGETS)}")
if len(arguments.targets) == 1:
    fuzz(arguments.targets[0], arguments.seconds)
command = [sys.executable, "-m", "fuzz", f"--seconds={arguments.seconds}"]
failed = [name for name in arguments.targets or TARGETS if subprocess.run([*command, name]).returncode]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
