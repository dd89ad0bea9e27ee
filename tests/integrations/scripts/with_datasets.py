import json
import time
from pathlib import Path

import datasets
import torch
from parts import Model, tell, train


def tokenise(row):
    time.sleep(0.01)  # the slow line
    return row


Path("rows.jsonl").write_text("".join(json.dumps({"x": [row / 96] * 4}) + "\n" for row in range(96)))
rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train", streaming=True)
loader = torch.utils.data.DataLoader(rows.map(tokenise).with_format("torch"), 4, num_workers=2)
tell(**train(loader, epochs=2, model=Model(0.005)))
