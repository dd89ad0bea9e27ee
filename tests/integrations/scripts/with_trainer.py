import sys

import transformers
from parts import Feed, HeldOut, Model, Reviews, tell

case = sys.argv[1]
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_accumulation_steps=3,
    num_train_epochs=2,
    max_steps=6 if case == "streamed" else -1,
    eval_strategy="no" if case == "streamed" else "epoch",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
trainer = transformers.Trainer(
    Model(0.02),
    arguments,
    train_dataset=Feed(400, read_s=0.01) if case == "streamed" else Reviews(80, read_s=0.01),
    eval_dataset=(Reviews if case == "alike" else HeldOut)(12),
)
trainer.train()
tell(updates=trainer.state.global_step)
