"""Data-parallel training, as the demo runs it on every host. With ``--alone``, in one process.

The data is the UCI set of handwritten digits (E. Alpaydin and C. Kaynak) that scikit-learn ships.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

TRAINING_ROWS = 1440
STEPS = 60
LEARNING_RATE = 0.8

Parameters = dict[str, Any]


def logits(parameters: Parameters, images: Any) -> Any:
    hidden = jnp.tanh(images @ parameters["w1"] + parameters["b1"])
    return hidden @ parameters["w2"] + parameters["b2"]


def loss(parameters: Parameters, images: Any, digits: Any) -> Any:
    chances = jax.nn.log_softmax(logits(parameters, images))
    return -(chances * jax.nn.one_hot(digits, 10)).sum(axis=1).mean()


def step(parameters: Parameters, images: Any, digits: Any) -> tuple[Parameters, Any]:
    value, slopes = jax.value_and_grad(loss)(parameters, images, digits)
    return jax.tree.map(lambda p, slope: p - LEARNING_RATE * slope, parameters, slopes), value


def main() -> None:
    if "--alone" not in sys.argv:
        jax.distributed.initialize()
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    random = np.random.default_rng(0)
    training, held_out = np.split(random.permutation(len(images)), [TRAINING_ROWS])
    shard = np.split(training, jax.process_count())[jax.process_index()]
    print(f"{len(shard)} rows here, on {jax.local_device_count()} of {jax.device_count()} devices")

    mesh = Mesh(np.array(jax.devices()), ("rows",))
    by_rows, everywhere = (NamedSharding(mesh, s) for s in (PartitionSpec("rows"), PartitionSpec()))
    batch = [jax.make_array_from_process_local_data(by_rows, a[shard]) for a in (images, digits)]
    start = {
        "w1": random.normal(0, 0.1, (64, 32)),
        "b1": np.zeros(32),
        "w2": random.normal(0, 0.1, (32, 10)),
        "b2": np.zeros(10),
    }
    parameters = {
        name: jax.make_array_from_process_local_data(everywhere, value.astype(np.float32))
        for name, value in start.items()
    }
    compiled_step = jax.jit(step)
    for number in range(1, STEPS + 1):
        parameters, value = compiled_step(parameters, *batch)
        value.block_until_ready()
        if number % 20 == 0 and jax.process_index() == 0:
            print(f"step {number}: loss {float(value):.3f}", flush=True)

    trained = jax.device_get(parameters)
    guesses = np.argmax(logits(trained, images[held_out]), axis=1)
    result = {
        "accuracy": float(np.mean(guesses == digits[held_out])),
        "held_out": len(held_out),
        "rows": shard.tolist(),
        "parameters": {name: value.tolist() for name, value in trained.items()},
    }
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
