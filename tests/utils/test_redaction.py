"""Secrets go, and what only looks like one stays. The keys here are made up."""

import sys

import pytest
import yaml

from parallelx.result import Check, Result
from parallelx.utils import redaction
from parallelx.utils.redaction import redact, redact_files, remember_secrets

HEX = "9f3c" * 10
PLAIN = "Zq7xLm2Vb9Tr"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *[("My key is {}.", start + "aB3" * 12) for start in ("hf_", "sk-", "sk-proj-", "sk-ant-", "ghp_", "glpat-")],
        ("{} was refused", "AKIA" + "A1" * 8),
        ("{}", ".".join(["eyJ" + "hbG" * 4] * 3)),
        ("env WANDB_API_KEY={} python train.py", HEX),
        ("wandb login --relogin {} && python train.py", HEX),
        ("train.py --api-key {} --lr 1", PLAIN),
        ("train.py --hub_token={}", "short"),
        ("train.py --token {}", "onlylowercase"),
        ("train.py --db-password '{}' --lr 1", "two words"),
        ("PGPASSWORD={} psql", "hunter2"),
        ("++task.options.openaiApiKey={}", PLAIN),
        ("['train.py', '--wandb-key', '{}']", HEX),
        ("Namespace(lr=0.1, service_token='{}')", PLAIN),
        ('{{"client_secret": "{}"}}', PLAIN),
        ('"{{\\"api_key\\": \\"{}\\"}}"', PLAIN),
        ("max_tokens=5,eos_token=x,auth_token={}", PLAIN),
        ("curl -H 'Authorization: Bearer {}'", PLAIN),
        ("postgres://me:{}@db/runs", "p@ss"),
        ("redis://:{}@cache", PLAIN),
        ("https://{}@github.com/me/repo", HEX),
        ("https://host/rows.jsonl?X-Amz-Signature={}&part=1", HEX),
        ("https://host/rows.jsonl?token={}&part=1", PLAIN),
    ],
)
def test_a_secret_is_replaced_and_nothing_around_it(text, secret):
    assert redact(text.format(secret)) == text.format("REDACTED")


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 5 --max_new_tokens=123456789 --tokenizer meta-llama/Llama-3.2-1B --tokenizer_name=Qwen2.5-7B",
        "--eos_token <|im_end|> --pad-token ENDOFTEXT1 eos_token_id=128009 --mask_token=[MASK]",
        "--text-key instruction_text --num_key_value_heads 8 key=model.layers.0.attention",
        "--use-auth-token --lr 0.1 --token true --api-key-file /etc/keys/mine --passes 3",
        "task-specific-heads-for-every-language risk-assessment-of-models sk-learn-compatible-estimator-wrapper",
        f"revision={HEX} ssh://git@github.com/me/repo https://host:8080/a@b",
        "api_key: ${oc.env:MY_KEY}",
        "KeyError: 'input_ids_2024' in the forward pass: gradients differ; Unexpected token: something",
    ],
)
def test_look_alikes_stay(text):
    assert redact(text) == text


def test_a_secret_of_the_environment_or_the_command_line_is_found_alone(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", HEX)
    monkeypatch.setenv("DB_PASSWORD", "train")
    monkeypatch.setenv("EOS_TOKEN", "end_of_text_1")
    monkeypatch.setattr(sys, "argv", ["parallelx", f"+task.options.api_key={PLAIN}"])
    assert redact(f"{HEX} {PLAIN.lower()} {HEX[:20]}...") == "REDACTED REDACTED REDACTED..."
    assert redact("train until end_of_text_1") == "train until end_of_text_1"


def test_a_commands_words_and_a_whole_result():
    command = ["train.py", "--password", "open sesame 1", "--secret", "--max-tokens", "5"]
    remember_secrets(command)
    assert redact(command) == ["train.py", "--password", "REDACTED", "--secret", "--max-tokens", "5"]
    config = {"api_key": PLAIN, "eos_token": "</s>"}
    result = Result("fail", checks=[Check("loss", False, 1, 0, detail="open sesame 1")], config=config)
    clean = redact(result)
    assert (clean.checks[0].detail, clean.config) == ("REDACTED", {"api_key": "REDACTED", "eos_token": "</s>"})
    assert result.config["api_key"] == PLAIN


def test_files_keep_their_form(tmp_path):
    config, log = tmp_path / "config.yaml", tmp_path / "rank0.log"
    config.write_text(yaml.safe_dump({"options": {"api_key": PLAIN, "token": None}, "lr": 0.1}))
    log.write_bytes(b"10%\r20%\xff password=hunter2\n")
    redact_files([config, log, tmp_path / "missing"])
    assert yaml.safe_load(config.read_text()) == {"options": {"api_key": "REDACTED", "token": None}, "lr": 0.1}
    assert log.read_bytes() == b"10%\r20%\xff password=REDACTED\n"
