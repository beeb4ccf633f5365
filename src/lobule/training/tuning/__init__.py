"""Searching for settings with Optuna, and nested cross-validation of that search."""
