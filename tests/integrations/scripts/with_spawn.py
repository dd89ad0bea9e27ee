import os

import torch
from parts import train_as_a_rank


def main(rank):
    train_as_a_rank(init_method=f"file://{os.path.abspath('meeting')}", rank=rank, world_size=2)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
