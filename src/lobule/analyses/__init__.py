"""Analyses. Each is a module with `run(settings, out)`, and the `TABLES` that it writes there."""
