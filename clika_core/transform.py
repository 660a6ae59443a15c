"""What a graph transform is written with. See docs/writing-a-transform.md."""

from clika_core._compiler.analysis import analyze
from clika_core._compiler.evaluate import evaluate
from clika_core._frontend.files.traversal import graphs_within
from clika_core._limits import MAX_FOLDED_BYTES
from clika_core._optimizer.editor import Editor, constant_of, rewrite
from clika_core._plugins.hooks import Transform

__all__ = ["MAX_FOLDED_BYTES", "Editor", "Transform", "analyze", "constant_of", "evaluate", "graphs_within", "rewrite"]
