"""How a model expects its text to be framed, and what a tokenizer's own files say of that."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from bitnet_jax.data.chat_templates import spelled_tokens
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.pretrained import PretrainedTokenizer

TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


@dataclass(frozen=True)
class Conventions:
    bos_id: int | None = None
    """Put before every text and conversation."""
    stop_ids: frozenset[int] = frozenset()
    """What ends a generation, besides the tokenizer's end-of-text token."""
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    chat_template: str | None = None
    template_variables: Mapping[str, str] = field(default_factory=dict)
    """Such as bos_token and eos_token."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The model's defaults for options of `generate`, such as temperature."""
    untrained_end: int | None = None
    """A token that ends a turn, and that LoRA's base can't write. The end of text is the target in its place."""


def conventions_of(tokenizer: Tokenizer) -> Conventions:
    if not isinstance(tokenizer, PretrainedTokenizer):
        return with_template_of(tokenizer, Conventions()) if tokenizer.chat_template else Conventions()
    variables = {role: spelling for role in TOKEN_ROLES if (spelling := tokenizer.named_token(role))}
    # A tokenizer may have a token that ends a turn without calling it special.
    added = {each["content"] for each in tokenizer.added_entries} - tokenizer.special_tokens.keys()
    ordinary = (token.encode() for token in spelled_tokens(tokenizer.chat_template or "") if token in added)
    ids = {token.decode(): tokenizer.token_bytes.index(token) for token in ordinary if token in tokenizer.token_bytes}
    own = Conventions(tokenizer.bos_id, frozenset(), tokenizer.special_tokens | ids, tokenizer.chat_template, variables)
    return with_template_of(tokenizer, own) if tokenizer.given_template else own


def with_template_of(tokenizer: Tokenizer, conventions: Conventions) -> Conventions:
    """For a tokenizer that `tokenizer.chat_template` has given a template."""
    special = {**conventions.special_tokens, **tokenizer.special_tokens}
    # Where there is no BOS token the end of text opens a document, and llama.cpp writes that too.
    opening = next((text for text, token in special.items() if token == conventions.bos_id), tokenizer.eos_token)
    variables = {"bos_token": opening, "eos_token": tokenizer.eos_token, **conventions.template_variables}
    return dataclasses.replace(
        conventions, special_tokens=special, chat_template=tokenizer.chat_template, template_variables=variables
    )
