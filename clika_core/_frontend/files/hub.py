"""Models on the Hugging Face Hub, addressed as hf://[TYPE/]ORG/REPO[@REVISION]/PATH."""

import posixpath
from pathlib import Path
from types import ModuleType

import attrs

from clika_core._errors import ClikaError, Status, invalid

_FORM = "a Hub address has the form hf://ORG/REPO/PATH.onnx"


@attrs.frozen
class HubFile:
    repository: str
    revision: str | None
    name: str
    #: The type of the repository: "model", "dataset" or "space".
    kind: str = "model"

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        try:
            uri = _library().parse_hf_uri(address)
        except ValueError as error:
            raise invalid(f"{_FORM}: {' '.join(str(error).split())}") from None
        if uri.type == "bucket":
            raise invalid("only the Hub's repositories are read, not its buckets: download the file first")
        if not uri.path_in_repo:
            raise invalid(f"{_FORM}, and this one names no file")
        return cls(uri.id, uri.revision, uri.path_in_repo, uri.type)

    def fetch_neighbour(self, location: str) -> Path:
        """Download the file at a path relative to this one's folder."""
        name = posixpath.join(posixpath.dirname(self.name), location)
        return attrs.evolve(self, name=name).fetch()

    def fetch(self) -> Path:
        """Download the file, unless the Hub's cache has it."""
        hub = _library()
        errors = hub.errors
        what = f"{self.name!r} of the repository {self.repository!r}"
        try:
            return Path(hub.hf_hub_download(self.repository, self.name, revision=self.revision, repo_type=self.kind))
        except errors.LocalEntryNotFoundError as error:
            raise ClikaError(Status.UNAVAILABLE, f"{what} is not cached, and the Hub cannot be reached") from error
        except errors.GatedRepoError as error:
            raise ClikaError(Status.UNAVAILABLE, f"{what} is gated: ask for access, then set HF_TOKEN") from error
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise ClikaError(Status.NOT_FOUND, f"the Hub has no {what}; a private one needs HF_TOKEN") from error
        except ValueError as error:
            raise invalid(" ".join(str(error).split())) from error
        except Exception as error:  # The kinds of network error depend on the Hub's HTTP client.
            raise ClikaError(Status.UNAVAILABLE, f"cannot download {what}: {' '.join(str(error).split())}") from error


def _library() -> ModuleType:
    try:
        import huggingface_hub.errors
    except ImportError:
        raise ClikaError(Status.UNAVAILABLE, "hf:// addresses need an extra: pip install 'clika[hub]'") from None
    return huggingface_hub
