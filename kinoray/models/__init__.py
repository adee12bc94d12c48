"""The model interface, the registry, serialization, and one directory per model family."""
