"""The state of a pipeline, its stored form, and sharing it among new workers."""
