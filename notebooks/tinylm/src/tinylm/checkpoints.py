"""Saving and restoring with Orbax. To try one: python -m tinylm.checkpoints FOLDER"""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from tinylm import model


def save(folder: Path, params: dict) -> None:
    """One host writes all of it, since the hosts share no disk. That need not be worker 0."""
    if jax.process_index() != 0:
        return
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(folder.resolve(), jax.device_get(params), force=True)


def restore(folder: Path) -> dict:
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder.resolve(), jax.device_get(model.initial_params()))


if __name__ == "__main__":
    whole_text = model.windows(np.arange(len(model.TEXT)))
    print(f"loss {model.loss(restore(Path(sys.argv[1])), whole_text):.4f}")
