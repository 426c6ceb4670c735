"""TensorFlow's Example records."""
