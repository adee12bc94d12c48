"""Grid sweeps: the plan, its trials and the report."""
