import pytest

from bitnet_jax.config import DataConfig, SourceConfig, TokenizerConfig
from bitnet_jax.data import preparation
from bitnet_jax.data.rendering.conventions import conventions_of
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import with_chat_template
from bitnet_jax.data.tokenizers.simple import ByteTokenizer

CHATML = TokenizerConfig("byte", chat_template="chatml")


@pytest.fixture
def template_file(tmp_path):
    def write(template):
        (tmp_path / "template.jinja").write_text(template)
        return str(tmp_path / "template.jinja")

    return write


@pytest.fixture
def renderer_of(template_file):
    def make(template, tokenizer=None):
        tokenizer = with_chat_template(tokenizer or ByteTokenizer(), template_file(template))
        return Renderer(tokenizer, conventions_of(tokenizer))

    return make


@pytest.fixture
def prepare(tmp_path):
    def run(*train, tokenizer=CHATML, given=(), **settings):
        settings = {"validation_fraction": 0.0, "cache_dir": str(tmp_path / ".cache"), **settings}
        entries = tuple(entry if isinstance(entry, SourceConfig) else str(entry) for entry in train)
        return preparation.prepare(DataConfig(entries, **settings), tokenizer, *given)

    return run
