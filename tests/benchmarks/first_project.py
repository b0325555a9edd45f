"""An ordinary small project: a package with five dependencies, a dozen modules and a text."""

import random

from tests.hosts.wheels import write_files

COMMAND = "python -m lab.train"
_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "lab"
version = "1"
dependencies = ["absl-py", "msgpack", "numpy", "pyyaml", "rich"]
"""
# One step of gradient descent, for a model that guesses a byte from the one before it.
_TRAIN = """\
import numpy as np
import yaml

config = yaml.safe_load(open("config.yaml"))
text = np.fromfile("data/text.txt", np.uint8, count=config["batch"] + 1)
weights = np.zeros((256, 256))
errors = np.exp(weights[text[:-1]])
errors /= errors.sum(axis=1, keepdims=True)
errors[np.arange(config["batch"]), text[1:]] -= 1
np.subtract.at(weights, text[:-1], config["rate"] * errors)
print("step 1 of version {version}")
"""


def write_project(folder):
    """16 files, of 250 kB in all."""
    letters = random.Random(0).choices("etaoin shrdlu", k=200_000)
    layer = "".join(f"def scaled_{n}(x):\n    return x * {n}\n\n\n" for n in range(125))
    write_files(folder, {f"src/lab/layers_{n}.py": layer for n in range(10)})
    others = {
        "pyproject.toml": _PYPROJECT,
        "README.md": "# lab\n",
        "config.yaml": "batch: 256\nrate: 0.1\n",
        "data/text.txt": "".join(letters),
        "src/lab/__init__.py": "",
    }
    write_files(folder, others)
    edit(folder, 0)
    return folder


def edit(folder, version):
    """Change the training script. Returns the line that it now prints."""
    write_files(folder, {"src/lab/train.py": _TRAIN.format(version=version)})
    return f"step 1 of version {version}"
