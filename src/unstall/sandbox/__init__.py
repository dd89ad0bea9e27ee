"""Runs a command so that it changes no existing file and starts no tracker run. `launch.start` is the way in.

The kernel lays a private overlay over the folders that the command most likely writes in, and makes the rest read-only
(`kernel`). Wherever there is no overlay, each Python of the job sends its own writes to a scratch folder (`view`,
`file_calls`, `libraries`).

What runs in the job uses relative imports, since `boot/sitecustomize.py` loads it without importing `unstall`.
"""
