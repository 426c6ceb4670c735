"""Values as bytes and back, and the envelope around stored bytes."""
