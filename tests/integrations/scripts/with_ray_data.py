import time

import numpy as np
import ray
from parts import tell, train


def decode(block):
    time.sleep(0.3)
    return {"x": np.stack([block["id"] / 96] * 4, axis=1)}


ray.init(num_cpus=2, include_dashboard=False, logging_level="ERROR")
rows = ray.data.range(96, override_num_blocks=12).map_batches(decode, batch_size=8, num_cpus=2)
rows.take(1)
tell(**train(rows.iter_torch_batches(batch_size=4)))  # the loader
