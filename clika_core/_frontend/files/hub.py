"""Models on the Hugging Face Hub, addressed as hf://ORG/REPO[@REVISION]/PATH."""

import posixpath
import re
from pathlib import Path

import attrs

from clika_core._errors import ClikaError, Status, invalid

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<name>.*[^/])")


@attrs.frozen
class HubFile:
    repository: str
    revision: str | None
    name: str

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        if (match := _ADDRESS.fullmatch(address)) is None:
            raise invalid("a Hub address has the form hf://ORG/REPO/PATH.onnx")
        return cls(**match.groupdict())

    def fetch_neighbour(self, location: str) -> Path:
        """Download the file at a path relative to this one's folder."""
        name = posixpath.join(posixpath.dirname(self.name), location)
        return attrs.evolve(self, name=name).fetch()

    def fetch(self) -> Path:
        """Download the file, unless the Hub's cache has it."""
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ClikaError(Status.UNAVAILABLE, "hf:// addresses need an extra: pip install 'clika[hub]'") from None
        what = f"{self.name!r} of the repository {self.repository!r}"
        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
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
