import sys

import torch
import webdataset
from parts import tell, train

case = sys.argv[1]
with webdataset.ShardWriter("shard-%d.tar", maxcount=24, verbose=0) as writer:
    for row in range(96):
        writer.write({"__key__": str(row), "json": [row / 96] * 4})


def as_sample(row):
    return {"x": torch.tensor(row["json"])}


if case == "unsplit":
    stages = webdataset.tarfile_to_samples(), webdataset.decode(), webdataset.map(as_sample)
    dataset = webdataset.DataPipeline(webdataset.SimpleShardList("shard-{0..3}.tar"), *stages)
else:
    dataset = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False).decode().map(as_sample)
if case == "rebatched":
    loader = webdataset.WebLoader(dataset.batched(12), batch_size=None, num_workers=2).unbatched().batched(4)
else:
    loader = webdataset.WebLoader(dataset, batch_size=4, num_workers=2)
tell(**train(loader, epochs=2))
