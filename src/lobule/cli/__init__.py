"""The command line: parses and validates settings before anything slow is imported."""
