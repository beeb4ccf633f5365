"""One module per command. Each has a `run` that takes its validated settings."""
