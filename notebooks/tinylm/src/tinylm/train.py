"""Trains on every chip of every host: python -m tinylm.train [--steps N] [--out FOLDER]"""

import argparse
import os
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tinylm import checkpoints, model

BATCH = 256
optimizer = optax.adam(1e-2)


@jax.jit
def step(params: dict, state: optax.OptState, batch: jax.Array) -> tuple:
    loss, gradients = jax.value_and_grad(model.loss)(params, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("out"))
    options = parser.parse_args()

    if int(os.environ.get("TPUKIT_WORKERS", "1")) > 1:
        jax.distributed.initialize()
    by_row = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    print(f"training on {jax.device_count()} devices")

    params = jax.device_get(model.initial_params())
    state = jax.device_get(optimizer.init(params))
    random = np.random.default_rng(0)
    for number in range(1, options.steps + 1):
        # Every host draws the same batch, and each device takes its own rows.
        rows = model.windows(random.integers(len(model.TEXT), size=BATCH))
        batch = jax.make_array_from_callback(rows.shape, by_row, rows.__getitem__)
        params, state, loss = step(params, state, batch)
        loss = float(loss)
        if number % 20 == 0:
            print(f"step {number}: loss {loss:.4f}")
    checkpoints.save(options.out / f"step_{options.steps}", params)


if __name__ == "__main__":
    main()
