import pytest

from tests.models.text.tiny import CHAT_TEMPLATE, write_bert, write_gpt, write_t5


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    return write_gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return write_gpt(tmp_path_factory.mktemp("chat"), chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("t5"))
