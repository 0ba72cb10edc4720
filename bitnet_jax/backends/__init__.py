"""What attaches to the core from outside: fast kernels, packed weights, and the checks that no edit is missed."""
