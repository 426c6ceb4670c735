"""What is learnt from the files of a table without reading their rows: columns and counts."""
