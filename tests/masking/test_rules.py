"""Every credential here is made up. Those of a known shape are put together, so that no scanner takes them for real."""

import random
import shlex
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstall.masking import mask_command, mask_guard, mask_line, mask_message, mask_name, mask_source, mask_text

HEX = "0f3a9c" * 6 + "77b1"
HF = "hf_" + "qZxWvKtRnB" * 3 + "mLpd"

# A plain word is a secret only by its place.
ARGUMENTS = [
    "--wandb-key {}",
    "--db-pass={}",
    "--api-keys one {}",
    "--auth me {}",
    "--password -{}",
    "--hftoken {}",
    "--dataset-token {}",
    "--output-auth {}",
    "python -c 'login(\"{}\")'",
    "WANDB_KEY={}",
    "'+logger.api_key=two {}'",
    "WANDB.KEY {}",
    "wandb login {}",
    "-p {}",
    "-u me:{}",
    "--account me:{}",
    "--psk {}",
    "https://{}@git.invalid/r",
    "--db postgres://me:a/b@{}@db.invalid/x",
    "me:{}@db.invalid",
    "https://store.invalid/a?x=1&sig={}",
    "--header 'Authorization: Bearer {}'",
    "-H 'X-Api-Key: {}'",
    "-H 'Cookie: a=b; c={}'",
    """--options '{{"anon": false, "secret": "a {}"}}'""",
    """--options '{{"credentials": {{"a": "{}"}}}}'""",
    "--dsn 'host=db password={} port=1'",
    "--store 'AccountName=a;AccountKey={};Suffix=b'",
    "bash -c 'HF_TOKEN={} python train.py'",
    "bash -c 'curl -u me:{} x && python train.py'",
    "bash -c 'python train.py --token \"{}\"'",
]
LINES = [
    'call(key="{}")',
    'environ["HF_TOKEN"] = "{}"',
    'environ.setdefault("WANDB_API_KEY", "{}")',
    'token = getenv("TOKEN", "{}")',
    'value = environ.get("HF_TOKEN") or "{}"',
    'add_argument("-p", "--password", type=str, help="for the store", default="{}")',
    'run(["curl", "-u", "me:{}", url])',
    'token: str = b"{}"',
    'user, password = "me", "{}"',
    'get(url, auth=("me", "{}"))',
    'get(url, auth=HTTPBasicAuth("me", "{}"))',
    'get(url, headers={{"Authorization": "Bearer " + "{}"}})',
    'get(url, headers={{"X-Api-Key": f"{}{{n}}"}})',
    'get("https://store.invalid/a?token=" + "{}")',
    'get(f"https://me:{}@store.invalid/{{name}}")',
    'ftp.login("me", "{}")',
    'run(["tool", "--password", "{}"])',
    'system("tool --token {} now")',
    """post(data='{{"secret": "{}"}}')""",
    'post(data="{{\\"secret\\": \\"{}\\"}}")',
    'assert password == "{}"',
    "connect()  # the password for staging: {}",
    "connect()  # key={}",
    "connect()  # use {} as the password",
    'system("aws configure set aws_secret_access_key {}")',
    'system("mysql -p{}9 db")',
    'add_header("X-Custom", "Token {}")',
    'connect(password="cut short {}',
    'password={}""", timeout=3)',
]


@pytest.mark.parametrize("template", ARGUMENTS)
def test_an_argument_under_a_secret_like_name_is_masked(template):
    masked = mask_command(shlex.split(template.format("walrus")))
    assert "walrus" not in " ".join(masked)
    assert mask_command(masked) == masked


@pytest.mark.parametrize("template", LINES)
def test_a_string_under_a_secret_like_name_is_masked(template):
    masked = mask_source(template.format("walrus"))
    assert "walrus" not in masked
    assert mask_source(masked) == masked


@pytest.mark.parametrize(
    "secret",
    [
        HEX,
        HF,
        "AKIA" + "EXAMPLEEXAMPLE12",
        "xoxb-" + "1234-5678-madeupwords",
        "550e8400-e29b-41d4",
        "P@ssw0rd!",
        "S3cr3t!",
    ],
)
def test_what_is_not_plain_is_masked_under_any_name(secret):
    assert mask_command(["--x", secret, f"y={secret}"]) == ["--x", "***", "y=***"]
    assert mask_source(f'f("{secret}")  # {secret}') == 'f("***")  # ***'
    assert mask_message(f"401 for {secret}") == "401 for ***"


@pytest.mark.parametrize(
    "alphabet", [string.ascii_letters + string.digits + "+/", string.ascii_letters, "0123456789abcdef"]
)
def test_random_tokens_are_masked(alphabet):
    draw = random.Random(0)
    for token in ("".join(draw.choices(alphabet, k=32)) for _ in range(500)):
        masked = mask_text(token)
        assert not any(token[start : start + 16] in masked for start in range(17))


@pytest.mark.parametrize(
    "command",
    [
        "python -u train.py --eos_token '</s>' --instance_token sks --max_tokens 512 --pad_token '[PAD]'",
        "--tokenizer gpt2 --use-auth --lr 3e-4 --text_key content --token-file ~/.token --use_auth_token True",
        "--model meta-llama/Llama-3.1-8B-Instruct --wrap LlamaDecoderLayer --arch resnext101_32x8d -p 10",
        "--prompt 'a photo of sks dog' --fim_token '<|fim_middle|>' --optim AdamW model.layers=[2,2] +seed=1",
        "/tmp/tmpk3j2_h1x/train.py --data 's3://bucket/train-{0000..0999}.tar' --out runs/2026-12-25T10-41-07",
        "torchrun --rdzv-endpoint node1:29500 --init tcp://10.0.0.1:23456 --config '{\"stage\": 2}' 数据/训练.txt",
    ],
)
def test_ordinary_arguments_stay(command):
    assert mask_command(shlex.split(command)) == shlex.split(command)


@pytest.mark.parametrize(
    "line",
    [
        'image = Image.open(f"{self.root}/{name}.jpg").convert("RGB")  # decode',
        'ids = tokenizer(row["text"], padding="max_length", return_tensors="pt")["input_ids"]',
        'rows = sorted(rows, key=lambda row: row.size("tokens"))',
        'login(token=os.environ["HF_TOKEN"], password=password)',
        'add_argument("--eos-token", type=str, default="end")',
        'name = row.get("key") or "unnamed"',
        'if key == "labels": out[key] = "none given"',
        'print(f"step {step}: loss {loss.item():.4f}, {dt * 1000:.2f}ms\\n")',
        'get(f"https://store.invalid/shard-{i:05d}.tar?download=true")',
        'layers = ["query", "key", "value"]  # one token at a time',
    ],
)
def test_ordinary_lines_stay(line):
    assert mask_source(line) == line


def test_a_line_is_read_with_the_statement_that_it_is_in():
    lines = [
        'x = "("\n',
        'f("""a\n',
        f'{HEX[:12]} pw=walrus""", g("b"),\n',
        "  secret=[\n",
        '    h("walrus")])\n',
        'h("c")',
    ]
    assert [mask_line(lines, number) for number in (3, 5, 6, 7)] == [
        '*** pw=***""", g("b"),',
        'h("***")])',
        'h("c")',
        "",
    ]


@pytest.mark.parametrize(
    ("guard", "masked"),
    [
        ("0/0: L['batch']['text'] == 'Ann has flu'", "0/0: L['batch']['text'] == '***'"),
        ("0/1: names == ['ann', \"o'neil\", 'cut sho", "0/1: names == ['***', \"***\", '***"),
        ("0/0: KeyError on seen['Ann Lee']", "0/0: KeyError on seen['***']"),
        ("0/0: tensor 'L['x']' size mismatch at index 0. expected 4, actual 5", None),
        ("0/0: tensor 'key' dtype mismatch. expected Float, actual Half", None),
        ("0/3: step == 3  # if step > 1:  # train.py:8 in forward", None),
    ],
)
def test_a_guard_keeps_its_names_and_numbers_and_loses_its_strings(guard, masked):
    assert mask_guard(guard) == (masked or guard)


def test_a_message_keeps_quoted_names_and_loses_quoted_sentences():
    assert mask_message("'Data' has no 'size': 'Ann has flu'") == "'Data' has no 'size': '***'"


def test_names_of_code_stay_and_tokens_in_names_go():
    kernel = "void at::native::reduce<4, sm90_xmma_gemm_bf16bf16_tilesize128x128x64>(MNISTDataset)"
    assert mask_name(kernel) == kernel
    assert mask_name(f"fetch https://a.invalid/b?sig=walrus {HF} {HEX}") == "fetch https://a.invalid/b?sig=*** *** ***"


@given(
    st.lists(st.sampled_from([*"\"'\\#=:,;@/?&()[]{} \n-é\udc80", '"""', "://", "key", "pw", "a1", "--"])).map("".join)
)
def test_any_text_can_be_masked(text):
    for mask in (mask_text, mask_name, mask_message, mask_guard, mask_source):
        assert isinstance(mask(text), str)
    assert len(mask_command(text.split(" "))) == len(text.split(" "))
    assert "\n" not in mask_line(text.splitlines(keepends=True), 2)
