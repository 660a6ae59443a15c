"""A model's folder, on disk or on the Hugging Face Hub: which ONNX file to run, and the files that describe it."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clika_core import ClikaError, Status
from clika_core.text._errors import import_extra, invalid, not_found

HUB_SCHEME = "hf://"
#: A repository, or a path in it without an extension.
_HUB_FOLDER = re.compile(r"hf://((models|datasets|spaces)/)?[^/]+/[^/]+(/[^.]*)?")
#: Without `file`, the first of these that a folder has is run.
_USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
_COMPANION_SUFFIXES = (".json", ".jinja", "merges.txt")
#: Exporters put the ONNX files at most this many folders below the configuration.
_DEEPEST = 2


class Folder:
    """Files by their path from the root. The model is in the subfolder `inner`, and its companions there or above."""

    def __init__(self, label: str, names: list[str], inner: str) -> None:
        self.label, self._names, self._inner = label, frozenset(names), inner
        #: The chosen ONNX file.
        self.model = ""

    def choose(self, file: str | None) -> None:
        """Choose the ONNX file. `file` is its path, its name, or the end of its name, such as "q4"."""
        prefix = f"{self._inner}/" if self._inner else ""
        models = sorted(n.removeprefix(prefix) for n in self._names if n.startswith(prefix) and n.endswith(".onnx"))
        if not models:
            raise not_found(f"{self.label} holds no ONNX file; onnxruntime-genai's builder or Optimum can export one")
        if file is None:
            self.model = prefix + models[0]  # So that the folder's configuration can be found.
            configured = self.json("genai_config.json").get("model", {}).get("decoder", {}).get("filename")
            wishes = [*([configured] if configured else ()), *_USUAL_FILES]
        else:
            wishes = [file, f"{file}.onnx", f"model_{file}.onnx", f"decoder_model_merged_{file}.onnx"]
        for wish in wishes:
            found = [wish] if wish in models else [name for name in models if name.endswith(f"/{wish}")]
            if len(found) == 1:
                self.model = prefix + found[0]
                return
        if file is not None:
            raise not_found(f"{self.label} has no single file {file!r}; its models are {', '.join(models)}")
        if len(models) > 1:
            raise invalid(f"{self.label} holds several models, so choose one as the file: {', '.join(models)}")

    def embedder(self) -> str | None:
        """The file with the embeddings of a decoder that lacks its own; of the same variant, if there is one."""
        variant = re.sub(r"^(decoder_)?model(_merged)?", "", posixpath.basename(self.model))
        return self._nearest(f"embed_tokens{variant}") or self._nearest("embed_tokens.onnx")

    def companions(self) -> list[str]:
        """The configuration and tokenizer files that belong to the model."""
        names = {posixpath.basename(name) for name in self._names if name.endswith(_COMPANION_SUFFIXES)}
        return sorted(name for name in names if self._nearest(name) and not name.endswith(".index.json"))

    def text(self, name: str) -> str | None:
        """The file of this name that is nearest to the model. None if there is none."""
        if (found := self._nearest(name)) is None:
            return None
        try:
            return self._path(found).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise invalid(f"cannot read {found} of {self.label}: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            content = json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise invalid(f"{name} of {self.label} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise invalid(f"{name} of {self.label} must hold a JSON object")
        return content

    def source(self, name: str) -> str:
        """What `clika.load` takes for this file."""
        raise NotImplementedError

    def _path(self, name: str) -> Path:
        raise NotImplementedError

    def _nearest(self, name: str) -> str | None:
        places = (posixpath.normpath(f"{parent.as_posix()}/{name}") for parent in Path(self.model).parents)
        return next((place for place in places if place in self._names), None)


class _LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        # transformers.js keeps the models in onnx/, and their configuration above it.
        is_below_its_configuration = path.name == "onnx" and not (path / "tokenizer.json").exists()
        self._root, inner = (path.parent, path.name) if is_below_its_configuration else (path, "")
        patterns = ["*", *(posixpath.join(inner, "*/" * depth, "*") for depth in range(_DEEPEST + 1))]
        files = (file.relative_to(self._root).as_posix() for pattern in patterns for file in self._root.glob(pattern))
        super().__init__(str(path), [name for name in files if not name.startswith(".")], inner)

    def source(self, name: str) -> str:
        return str(self._path(name))

    def _path(self, name: str) -> Path:
        return self._root / name


class _HubFolder(Folder):
    """Downloads a file only when it is asked for. Without a connection, it is what the Hub's cache has."""

    def __init__(self, address: str) -> None:
        self._hub, self.label = import_extra("huggingface_hub", "hub"), address
        with self._refusals():
            uri = self._hub.parse_hf_uri(address)
            self._repository = {"repo_id": uri.id, "revision": uri.revision, "repo_type": uri.type}
            names = self._list()
        self._root = address.removesuffix(uri.path_in_repo).rstrip("/")
        super().__init__(address, names, uri.path_in_repo)

    def source(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _list(self) -> list[str]:
        try:
            return [file.rfilename for file in self._hub.repo_info(**self._repository).siblings]
        except Exception as error:  # The kinds of network error depend on the Hub's HTTP client.
            for name in ("tokenizer.json", "config.json"):
                if isinstance(cached := self._hub.try_to_load_from_cache(filename=name, **self._repository), str):
                    snapshot = Path(cached).parent
                    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
            raise error

    def _path(self, name: str) -> Path:
        with self._refusals():
            return Path(self._hub.hf_hub_download(filename=name, **self._repository))

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        errors = import_extra("huggingface_hub.errors", "hub")
        try:
            yield
        except errors.GatedRepoError as error:
            raise ClikaError(Status.UNAVAILABLE, f"{self.label} is gated: ask for access, then set HF_TOKEN") from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise not_found(f"the Hub has no {self.label}; a private repository needs HF_TOKEN") from error
        except ValueError as error:
            raise invalid(f"a Hub address has the form hf://ORG/REPO: {' '.join(str(error).split())}") from error
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ClikaError(Status.UNAVAILABLE, f"cannot download {self.label}: {reason}") from error


def is_folder(source: str) -> bool:
    """Whether a path or an address names a folder, and not one file."""
    if source.startswith(HUB_SCHEME):
        return _HUB_FOLDER.fullmatch(source) is not None and not source.endswith(".onnx")
    return os.path.isdir(os.path.expanduser(source))


def open_folder(source: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> Folder:
    """The folder at a path or address, with its model chosen. The source may also be the ONNX file itself."""
    if not isinstance(source, str | os.PathLike) or not isinstance(file, str | os.PathLike | None):
        raise invalid("a language model is opened from a folder or from hf://ORG/REPO, and its file is a name")
    name, chosen = os.fsdecode(source), file if file is None else Path(file).as_posix()
    folder: Folder
    if name.startswith(HUB_SCHEME):
        if name.endswith(".onnx"):
            name, chosen = posixpath.split(name)
        folder = _HubFolder(name.rstrip("/"))
    else:
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if os.path.isfile(path):
            path, chosen = path.parent, path.name
        elif not os.path.isdir(path):
            raise not_found(f"there is no folder {name}; a repository of the Hub is written hf://ORG/REPO")
        folder = _LocalFolder(path)
    folder.choose(chosen)
    return folder
