"""One of two processes, given a port and its index. The second dies at the end."""

import json
import os
import sys

import jax
import numpy as np


def main(port, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=1,
    )
    from tests.support.meshes import MODELS, mesh_of, on_mesh, train

    model = MODELS["mlp"]()
    own = jax.tree.map(lambda x: np.split(np.asarray(x), 2)[index], model.batch)
    model = model._replace(batch=own)
    for strategy in ("data", "fsdp", "tensor"):
        step = on_mesh(model.loss, mesh_of(4), strategy)
        print(json.dumps([float(loss) for loss in train(step, model)[1]]), flush=True)
    if index:
        os._exit(0)
    train(step, model)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
