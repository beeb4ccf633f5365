"""The tile store, and the sampling and augmentation of training patches."""
