import os
import shutil

import parts
import ray.train.torch
import torch

from unstall import environment

HERE = os.getcwd()


def train_on_a_worker():
    dataset = parts.Reviews(96, read_s=0.02 * ray.train.get_context().get_world_rank())
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(dataset, 4))
    parts.tell(HERE, **parts.train(loader, model=ray.train.torch.prepare_model(parts.Model(0.02))))


variables = environment("run")
shutil.rmtree("run")  # as on a host that does not share the driver's disk
ray.init(num_cpus=3, include_dashboard=False, logging_level="ERROR", runtime_env={"env_vars": variables})
ray.train.torch.TorchTrainer(
    train_on_a_worker,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
).fit()
