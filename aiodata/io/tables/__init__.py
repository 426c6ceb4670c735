"""What is done only for Parquet and Arrow: their folders, counts and schemas."""
