"""Saved models, and prediction over slides of any size."""
