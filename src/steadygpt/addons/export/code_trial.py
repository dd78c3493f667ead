"""Running an export's code as its receiver would: in a new process, with nothing of the user's."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load, save_file
from torch import Tensor

from steadygpt.support.files import is_users_path

# What Python and libraries need in order to start, and to find the hub and its cache.
_KEPT_VARIABLES = re.compile(
    r"PATH|SYSTEMROOT|HOME|USERPROFILE|USERNAME|TE?MP|TMPDIR|(DY)?LD_LIBRARY_PATH|OMP_NUM_THREADS"
    r"|HF_(HOME|ENDPOINT|HUB_\w+)|XDG_CACHE_HOME|\w+_PROXY|SSL_CERT_\w+",
    re.IGNORECASE,
)
_LONGEST_ERROR = 200  # characters
# The program of the new process. It reads the file `tokens`, and writes the file `logits`.
_RECEIVER = """
import json, pathlib, sys, types

# Import the exported folder as a package, with the libraries at hand but without steadygpt.
folder = pathlib.Path(sys.argv[1])
sys.path[:] = json.loads(sys.argv[2])
sys.modules["steadygpt"] = None
sys.modules["export"] = types.ModuleType("export")
sys.modules["export"].__path__ = [str(folder)]

import torch
from safetensors.torch import load_file, save_file
from export.building_steadygpt import build_network

# Build and fill the network as modeling_steadygpt.py has transformers do it.
config = json.loads((folder / "config.json").read_bytes())
model = torch.nn.Module()
model.network = build_network(config["shape"], config["network_arguments"])
for layer in model.modules():
    layer._non_persistent_buffers_set.clear()
weights = load_file(folder / "model.safetensors")
weights |= {name: weights[source] for name, source in config["shared_tensors"].items()}
model.load_state_dict(weights)

with torch.no_grad():
    logits = model.network.eval()(load_file("tokens")["tokens"])
save_file({"logits": logits.contiguous()}, "logits")
"""


class TrialFailed(Exception):
    """The exported code has failed. The text is the last line that its process printed."""


def logits_elsewhere(folder: Path, tokens: Tensor) -> Tensor:
    """Run the exported folder's network on these tokens in a clean process. Return its logits.

    The process has neither steadygpt nor the user's files and variables, so code that leans on any
    of them fails here, with `TrialFailed`, and not later for the export's receiver.
    """
    library_paths = [os.path.abspath(entry) for entry in sys.path if not is_users_path(Path(entry))]
    variables = {name: os.environ[name] for name in os.environ if _KEPT_VARIABLES.fullmatch(name)}
    # -I keeps Python's path to what is given here, and -B leaves no __pycache__ in the export.
    python = [sys.executable, "-I", "-B", "-c", _RECEIVER]
    with tempfile.TemporaryDirectory() as working_dir:
        save_file({"tokens": tokens}, Path(working_dir, "tokens"))
        process = subprocess.run(
            [*python, str(folder.absolute()), json.dumps(library_paths)],
            cwd=working_dir,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if process.returncode != 0:
            lines = process.stderr.decode(errors="replace").strip().splitlines()
            cause = lines[-1].strip() if lines else f"status {process.returncode}"
            raise TrialFailed(cause[:_LONGEST_ERROR])
        return load(Path(working_dir, "logits").read_bytes())["logits"]
