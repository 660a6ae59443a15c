"""Text generation with decoder models, on top of clika's public API. It needs the extra `text`. See docs/text.md."""

from clika_core.text._model import LanguageModel
from clika_core.text._reply import Reply
from clika_core.text._token import Token

__all__ = ["LanguageModel", "Reply", "Token"]
