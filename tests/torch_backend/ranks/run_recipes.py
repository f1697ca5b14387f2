"""Runs programs one after another, and saves the `loss` and `model` that each leaves, in the current directory.

Each argument is a program's path, a colon, and a free port for its store. The imports take most of the time, so they
are done once, and each program runs in a fork.
"""

import ast
import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

RANK = int(os.environ.get("RANK", "0"))


def import_for(path):
    imports = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), path, "exec"), {})


def run(path, port):
    # In torchrun's own store, a program would find the addresses that the one before it left.
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=port)
    if path.stem.endswith("hcomm"):
        os.environ["GLOO_SOCKET_IFNAME"] = "missing"  # A framework that fell back to Gloo would fail.
    torch.manual_seed(RANK)  # Replicas then agree only if their ranks communicate.
    exec(compile(path.read_text(), path, "exec"), names := {"__name__": "__main__"})
    shards = [each.to_local() if isinstance(each, DTensor) else each for each in names["model"].parameters()]
    weights = torch.cat([shard.flatten() for shard in shards]).tolist()
    result = {"loss": torch.as_tensor(names["loss"]).item(), "weights": weights}
    Path(f"{path.stem}-{RANK}.json").write_text(json.dumps(result))


for argument in sys.argv[1:]:
    name, _, port = argument.rpartition(":")
    import_for(Path(name))
    if not (child := os.fork()):
        run(Path(name), port)
        sys.exit()  # The frameworks' exit handlers run too.
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        sys.exit(f"{name} exited with code {code} on rank {RANK}")
