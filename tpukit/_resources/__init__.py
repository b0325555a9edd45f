"""Sessions, fluent specs and handles: where the layers meet."""
