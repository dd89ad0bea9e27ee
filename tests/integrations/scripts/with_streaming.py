import os
import sys

import torch
from parts import Model, tell, train
from streaming import MDSWriter, StreamingDataLoader, StreamingDataset

with MDSWriter(out="bucket/reviews", columns={"x": "ndarray:float32:4"}, size_limit=1024) as writer:
    for row in range(96):
        writer.write({"x": torch.full((4,), row / 96).numpy()})
remote = os.path.abspath("bucket/reviews")
dataset = StreamingDataset(remote=remote, local=os.path.abspath("cache"), batch_size=int(sys.argv[1]))
tell(**train(StreamingDataLoader(dataset, 4, num_workers=1), epochs=2, model=Model(0.005)))
