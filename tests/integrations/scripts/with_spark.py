import os
import sys

from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession

from unstall import environment

os.environ["PYSPARK_PYTHON"] = sys.executable
builder = SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.ui.enabled", "false")
for name, value in environment("run").items():
    builder.config(f"spark.executorEnv.{name}", value)
with builder.getOrCreate():
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "as_a_rank.py")
    TorchDistributor(num_processes=2, local_mode=False, use_gpu=False).run(script, os.getcwd())
