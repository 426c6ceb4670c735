"""The engine's own stages: those that need more than an `Operator` can do."""
