"""Statistics and plans as text and as HTML. Imported on first use."""
