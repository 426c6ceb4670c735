"""What Parquet and Arrow files have in common."""
