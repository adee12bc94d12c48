"""Ray sessions, cluster resources, local or distributed execution, and the process environment."""
