"""One reader per label or gaze format, all returning the same records."""
