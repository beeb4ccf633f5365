"""Training one fold, and cross-validation."""
