"""Files, local and remote: finding, reading and replacing them."""
