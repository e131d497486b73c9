import pytest

from tests.finetune.samples import conversations, save_chat_model, write_rows


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def chat(chat_model, tmp_path):
    """The overrides of a run on ten conversations."""
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": messages} for messages in conversations(10)])
    return f"model={chat_model} task=finetune data=chat data.path={path} task.lr=3e-3"


@pytest.fixture
def tune(job, chat):
    return lambda overrides="", *more: job(f"{chat} {overrides}", *more)
