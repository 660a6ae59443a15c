import pytest
from support.language_models import write_decoder, write_reciter

from clika_core.text import LanguageModel


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def model(decoder_folder):
    with LanguageModel.open(decoder_folder, threads=1) as opened:
        yield opened


@pytest.fixture
def reciter(tmp_path):
    """Opens a model that recites a text."""
    return lambda text: LanguageModel.open(write_reciter(tmp_path, text), threads=1)
