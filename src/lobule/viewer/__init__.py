"""Slides and results in a browser. Every layer is drawn here as tiles, so the browser never holds the shapes."""
