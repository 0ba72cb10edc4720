"""Writing a model for another program, and proving that it arrived whole."""
