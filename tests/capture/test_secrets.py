import pytest

from unstall.capture.secrets import mask_command, mask_source


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("--hf-token abc --lr 1", "--hf-token *** --lr 1"),
        ("--api_key=abc WANDB_API_KEY=abc", "--api_key=*** WANDB_API_KEY=***"),
        ("https://me:abc@store/a?sig=abc&x=1", "https://me:***@store/a?sig=***&x=1"),
        ("--tokenizer gpt2 --max-tokens 8 --use-auth --lr 1", "--tokenizer gpt2 --max-tokens 8 --use-auth --lr 1"),
    ],
)
def test_credentials_in_a_command_are_masked(command, masked):
    assert mask_command(command.split()) == masked.split()


def test_only_literals_are_masked_in_source():
    assert mask_source('connect(password="abc", token=token)') == 'connect(password="***", token=token)'
