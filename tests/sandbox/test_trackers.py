"""Trackers are switched off whatever the script asks for. These stand-ins print what the real ones would act on."""

import subprocess
import sys

from unstall.sandbox import launch

LIBRARIES = {
    "wandb.py": "import os\ndef init(mode=None): print(mode, os.environ['WANDB_MODE'])\ndef login(): print('login')",
    "neptune.py": "class Run:\n    def __init__(self, mode): print(mode)",
    "clearml.py": "class Task:\n    @classmethod\n    def set_offline(cls, offline_mode): print(offline_mode)",
    "huggingface_hub/hf_api.py": (
        "class HfApi:\n    def upload_folder(self, repo_id): print('pushed')\nupload_folder = HfApi().upload_folder"
    ),
}
SCRIPT = """
import os, clearml, neptune, wandb
from huggingface_hub import hf_api
os.environ["WANDB_MODE"] = "online"
wandb.login()
wandb.init(mode="online")
neptune.Run(mode="async")
clearml.Task.set_offline(False)
hf_api.upload_folder(repo_id="me/model")
hf_api.HfApi().upload_folder(repo_id="me/model")
"""


def test_a_script_cannot_switch_them_back_on(tmp_path):
    (tmp_path / "huggingface_hub").mkdir()
    (tmp_path / "huggingface_hub/__init__.py").touch()
    for name, code in LIBRARIES.items():
        (tmp_path / name).write_text(code)
    with launch.start([sys.executable, "-c", SCRIPT], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as child:
        assert child.communicate()[0].splitlines() == ["disabled disabled", "debug", "True"]
    assert child.returncode == 0
