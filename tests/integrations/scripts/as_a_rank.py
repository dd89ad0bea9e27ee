import os
import sys

from parts import train_as_a_rank

if "OMPI_COMM_WORLD_RANK" in os.environ:
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    train_as_a_rank(init_method=f"file://{os.path.abspath('meeting')}", rank=rank, world_size=size)
else:
    train_as_a_rank(*sys.argv[1:])
