"""Analyses. Each is a module with `run(settings, out)`."""
