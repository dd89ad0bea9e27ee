"""One probe a file. Each has `install(recorder, probe, torch)`, and is listed in `capture.install.PROBES`."""
