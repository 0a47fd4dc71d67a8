import pytest

from ckptstore.redaction import redact, redact_command


@pytest.mark.parametrize(
    "command",
    [
        ["train.py", "--api-key", "hunter2"],
        ["train.py", "--hf_token=hunter2"],
        ["train.py", "--dbPassword", "hunter2"],
        ["train.py", "--no-auth", "--secret", "hunter2"],
        ["train.py", "logger.api_key=hunter2"],
        ["env", "PGPASSWORD=hunter2", "python"],
        ["sh", "-c", "AWS_SECRET_ACCESS_KEY='a hunter2' python train.py --token hunter2"],
        ["train.py", '{"lr": 0.1, "client_secret": "hunter2"}'],
        ["train.py", "--data", "https://name:hunter2@host/x"],
        ["train.py", "--data", "postgres://name:p@hunter2@host/x"],
        ["train.py", "--data=s3://AKID:a/hunter2@bucket/x"],
        ["train.py", "--data", "https://host/x?X-Amz-Signature=hunter2"],
        ["train.py", "--azure", "AccountName=a;AccountKey=hunter2==;EndpointSuffix=b"],
        ["train.py", "--password=x,hunter2"],
        ["env", "DB_PASSWORD=correct hunter2", "python"],
        ["curl", "-H", "Authorization: Basic hunter2"],
        ["train.py", "hf_hunter2hunter2hunter2"],
    ],
    ids=" ".join,
)
def test_secrets_in_a_command_are_hidden(command):
    redacted = redact_command(command)
    assert "hunter2" not in " ".join(redacted)
    assert (len(redacted), redacted[0]) == (len(command), command[0])


def test_the_rest_of_a_command_is_kept():
    command = [
        *("python", "hf_finetune_distilgpt2.py", "--no-auth", "--epochs", "3", "--max-tokens", "9"),
        *("--tokenizer", "gpt2", "--monkey=1", "s3://bucket/data@2", "http://host:80/a", "lr=0.1"),
    ]
    assert redact_command(command) == command


def test_the_values_of_secret_variables_are_hidden_anywhere(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("DATA_FOLDER", "/data/cifar10")
    assert redact("use 0123456789abcdef on /data/cifar10") == "use *** on /data/cifar10"
