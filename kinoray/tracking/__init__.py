"""MLflow runs, logged models and logged evaluations."""
