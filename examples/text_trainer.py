"""Fine-tunes distilgpt2 with Hugging Face Trainer on streamed, tokenised and packed text."""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or reading local files is reported to the hub
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

MODEL = "distilbert/distilgpt2"
BLOCK = 64
SENTENCE = "the loader reads a batch slowly and then every worker waits for the model to train one step"


def write_corpus(folder, shards=4, documents=500):
    draw = random.Random(0)
    for shard in range(shards):
        texts = (" ".join(draw.choices(SENTENCE.split(), k=draw.randint(20, 300))) for _ in range(documents))
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def pack(documents):
    tokens = [token for ids in documents["input_ids"] for token in ids]
    blocks = [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK)]
    return {"input_ids": blocks, "labels": blocks}


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--save-steps", type=int, default=2)
    arguments = parser.parse_args()

    write_corpus(folder)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    stream = load_dataset("json", data_files=str(folder / "*.jsonl"), split="train", streaming=True)
    stream = stream.shuffle(seed=0, buffer_size=500)
    stream = stream.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text"])
    stream = stream.map(pack, batched=True, remove_columns=["attention_mask"])
    settings = TrainingArguments(
        output_dir=str(folder / "out"),
        max_steps=arguments.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        save_steps=arguments.save_steps,
        save_total_limit=1,
        logging_steps=8,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    Trainer(model, settings, train_dataset=stream, data_collator=default_data_collator).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
