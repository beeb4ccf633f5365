"""Models that classify the rows of a table of measurements. Nothing here imports torch."""
