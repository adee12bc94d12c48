"""Option declarations, the shared training config, and parsing from flags and YAML."""
