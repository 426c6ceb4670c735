"""Reading files as a stage."""
