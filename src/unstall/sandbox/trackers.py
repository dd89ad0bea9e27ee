"""Keeps a script from starting a tracker run or uploading anything, while its calls still succeed.

Trackers that only write files, as TensorBoard does, need nothing here.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .hooks import Around, argument, hook_on_import
from .layout import Layout

Call = Callable[..., Any]

_HUB_CHANGES = (
    *("create_repo", "delete_repo", "move_repo", "update_repo_settings", "update_repo_visibility"),
    *("create_branch", "delete_branch", "create_tag", "delete_tag", "create_pull_request", "super_squash_history"),
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("delete_file", "delete_files", "delete_folder", "create_bucket", "batch_bucket_files"),
)
_S3_CHANGES = ("Put", "Upload", "Copy", "Delete", "Create", "Complete", "Abort")
_S3_ANSWER = {"ETag": "", "UploadId": "none", "CopyPartResult": {"ETag": ""}, "Deleted": []}


def variables(layout: Layout) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": _mlflow_store(layout),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def install(layout: Layout) -> None:
    """A script's own arguments and variables would override ours, so the calls that start a run are hooked too."""

    def forcing(**forced: Any) -> Around:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            os.environ.update(variables(layout))
            return call(*args, **kwargs | forced)

        return around

    def local_store(*_: object, **__: object) -> str:
        return _mlflow_store(layout)

    hook_on_import(
        {f"huggingface_hub.hf_api:{on}{name}": _skip_on_hub for on in ("", "HfApi.") for name in _HUB_CHANGES}
    )
    hook_on_import(
        {
            "wandb:init": forcing(mode="disabled"),
            "wandb:login": lambda *_, **__: True,
            "comet_ml:start": forcing(online=False),
            "comet_ml:Experiment.__init__": forcing(disabled=True),
            "comet_ml:ExistingExperiment.__init__": forcing(disabled=True),
            "neptune:Run.__init__": forcing(mode="debug"),
            "neptune:Model.__init__": forcing(mode="debug"),
            "neptune:ModelVersion.__init__": forcing(mode="debug"),
            "neptune:Project.__init__": forcing(mode="debug"),
            "clearml:Task.set_offline": lambda call, *_, **__: call(True),
            "mlflow.tracking._tracking_service.utils:_resolve_tracking_uri": local_store,
            "mlflow.tracking._model_registry.utils:_resolve_registry_uri": local_store,
            "botocore.client:BaseClient._make_api_call": _skip_on_s3,
            "aiobotocore.client:AioBaseClient._make_api_call": _skip_on_s3_async,
        }
    )


def _mlflow_store(layout: Layout) -> str:
    return f"file://{layout.scratch}/mlruns"


def _skip_on_hub(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the two kinds of answer that callers read."""
    hub, answer = sys.modules["huggingface_hub.hf_api"], None
    repo = argument(tuple(each for each in args if isinstance(each, str)), kwargs, 0, "repo_id")
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # These differ between versions.
        url = f"{hub.api.endpoint}/{repo if '/' in repo else f'nobody/{repo}'}"
        is_repo = call.__name__ == "create_repo"
        answer = hub.RepoUrl(url) if is_repo else hub.CommitInfo(f"{url}/commit/0", "", "", "0")
    if not kwargs.get("run_as_future"):
        return answer
    from concurrent.futures import Future

    future: Future[Any] = Future()
    future.set_result(answer)
    return future


def _skip_on_s3(call: Call, client: Any, operation: str, parameters: Any) -> Any:
    return dict(_S3_ANSWER) if _changes_s3(client, operation) else call(client, operation, parameters)


async def _skip_on_s3_async(call: Call, client: Any, operation: str, parameters: Any) -> Any:
    return dict(_S3_ANSWER) if _changes_s3(client, operation) else await call(client, operation, parameters)


def _changes_s3(client: Any, operation: str) -> bool:
    is_s3 = client.meta.service_model.service_name == "s3"
    return is_s3 and operation.startswith(_S3_CHANGES) and operation != "CreateSession"  # That one is for reading too.
