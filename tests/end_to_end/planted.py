"""A different secret for each place where a user can write one, and a job's functions that use them all."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import transformers

from tests import chats

# By variable. Most have no name that would give them away.
ENVIRONMENT = {
    name: f"planted-{name.lower().replace('_', '-')}-0451"
    for name in (
        "JUDGE_API_KEY",
        "OPENAI_API_KEY_2",
        "DB_PASS",
        "TEAM",
        "WHO",
        "WORD",
        "QUERY",
        "GAME",
        "NOTES",
        "RANKS",
        "HUB",
    )
}
LITERAL = {
    place: f"planted-literal-{place}-0451"
    for place in ("args", "header", "user", "password", "query", "lone-user", "env", "wandb", "advantage", "vllm")
}
FORWARDED = {"ONLY_FORWARDED": "planted-forwarded-0451"}  # for --env
TEMPLATE_ARGUMENT = "no-secret-at-all-0451"

FUNCTIONS = """
import os
from rlsys import Reply

def logging(completions, log_extra, credential, openai_key):
    assert credential.startswith("planted") and openai_key.startswith("planted")
    log_extra("request", [f"sent {credential} and {openai_key}"] * len(completions))
    return [0.0] * len(completions)

class Game:
    def __init__(self, login, github_token):
        assert login.startswith("planted") and github_token.startswith("planted")

    def step(self, text):
        return Reply()

def centred(rewards, login, api_key):
    assert login.startswith("planted") and api_key.startswith("planted")
    return rewards - rewards.mean(-1, keepdim=True)

def look_up():
    '''Asks the shop.'''
    raise ConnectionError(f"the shop refused {os.environ['DB_PASS']}")
"""


def settings(port):
    """Returns the settings to merge into a config, with rewards to append, for a `judge` on that port."""

    def reference(name):
        return f"${{oc.env:{name}}}"

    host = f"127.0.0.1:{port}"
    user, password, query = map(reference, ("WHO", "WORD", "QUERY"))
    headers = {"X-Team": reference("TEAM"), "X-Other": LITERAL["header"]}
    rewards = [
        {
            "fn": "using.py:logging",
            "args": {"credential": reference("OPENAI_API_KEY_2"), "openai_key": LITERAL["args"]},
        },
        {"name": "a", "fn": f"http://{user}:{password}@{host}/?q={query}", "args": {"headers": headers}},
        {"name": "b", "fn": f"http://{LITERAL['user']}:{LITERAL['password']}@{host}/?api_key={LITERAL['query']}"},
        {
            "name": "c",
            "fn": f"http://{LITERAL['lone-user']}@{host}/",
            "args": {"headers": {"X-Db": reference("DB_PASS")}},
        },
    ]
    wandb = {"mode": "offline", "settings": {"api_key": LITERAL["wandb"]}}
    return {
        "rewards": rewards,
        "run": {"tensorboard": True, "wandb": wandb | {"config": {"api_key": reference("NOTES")}}},
        "data": {"chat_template_args": {"motto": TEMPLATE_ARGUMENT}},
        "env": {"fn": "using.py:Game", "args": {"login": reference("GAME"), "github_token": LITERAL["env"]}},
        "rollout": {"vllm": {"hf_token": LITERAL["vllm"], "model_loader_extra_config": {"login": reference("HUB")}}},
        "algorithm": {
            "advantage": "using.py:centred",
            "advantage_args": {"login": reference("RANKS"), "api_key": LITERAL["advantage"]},
        },
    }


def found_in(content):
    """Returns the secrets that these bytes hold."""
    secrets = (*ENVIRONMENT.values(), *LITERAL.values(), *FORWARDED.values())
    return [secret for secret in secrets if secret.encode() in content]


def found_below(*folders):
    """Returns the secrets by file."""
    found = {}
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        if secrets := found_in(file.read_bytes()):
            found[str(file)] = secrets
    return found


class _Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        queries = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"]
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic "))
        self.server.received.update(found_in(f"{self.path} {self.headers}".encode() + login))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": [0.0] * len(queries)}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def judge():
    """Yields a reward server, which notes the secrets that reach it in `received`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Judge) as server:
        server.received = set()
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def write_calling_model(folder):
    """A random chat model. A quarter of its tokens are calls of `look_up`, and a quarter end a turn."""
    chats.write_model(folder, "qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    call = '<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'
    tokenizer.add_tokens([f"{call}{number}" for number in range(128)])
    tokenizer.add_tokens(ends := [f"<end-{number}>" for number in range(128)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", *ends])
    model.save_pretrained(folder)
    return folder
