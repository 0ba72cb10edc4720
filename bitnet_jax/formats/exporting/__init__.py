"""Writing a model for another program, and checking it by reading it back."""
