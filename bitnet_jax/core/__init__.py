"""What a researcher edits, in plain Flax and Optax. It imports only the config, and back ends attach from outside."""
