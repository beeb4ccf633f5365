"""A cohort: its manifest, tables, checks and splits."""
