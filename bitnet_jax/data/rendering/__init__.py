"""Text or a conversation -> ids and loss weights, in the same way for training, evaluation, `chat` and `generate`."""
