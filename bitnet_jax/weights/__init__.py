"""A model's weights apart from any file format."""
