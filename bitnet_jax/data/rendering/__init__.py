"""Text or a conversation -> ids and loss weights, in the same way for training, evaluation, `chat` and `generate`."""

from bitnet_jax.data.rendering.conventions import Conventions, conventions_of
from bitnet_jax.data.rendering.messages import Conversation, read_conversation
from bitnet_jax.data.rendering.renderer import Rendered, Renderer

__all__ = ["Conventions", "Conversation", "Rendered", "Renderer", "conventions_of", "read_conversation"]
