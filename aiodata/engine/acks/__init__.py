"""Following elements from an acknowledging source until they are finished."""
