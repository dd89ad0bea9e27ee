"""One kind of hook a file. Each has `install(recorder, guard, torch)`, and is listed in `capture.install.HOOKS`."""
