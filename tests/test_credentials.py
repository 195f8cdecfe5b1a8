"""Credentials in env arguments are neither written to a file nor printed. All of them here are placeholders."""

import json
import os
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from run_commands import CommandRunner, FailingChain, read_files

import flambe_rl as fl
from flambe_rl.baselines import uniform
from flambe_rl.credentials import REDACTED, find_secrets, redact_errors, redact_text, redact_value
from flambe_rl.runs.description import describe_value
from flambe_rl.runs.env_args import format_env_args

FAKE_KEY = "FAKE-KEY-PLACEHOLDER"
FAKE_URL = "postgresql://reader:FAKE-PASSWORD-PLACEHOLDER@database.invalid/plant"  # never opened
CREDENTIALS = f"--env-arg api_key={FAKE_KEY} --env-arg database_url={FAKE_URL}"
EXPLORE = "explore Authenticated-v0 --env-arg shift=1 --steps 400 --out run"
ENV_ARGS = {"api_key": FAKE_KEY, "database_url": FAKE_URL}


class AuthenticatedChain(FailingChain):
    """Accepts any key that begins with `FAKE_KEY`, and quotes its credentials in its errors."""

    def __init__(self, api_key, database_url, shift=0):
        if not api_key.startswith(FAKE_KEY) or database_url != FAKE_URL:
            raise PermissionError(f"{database_url} rejected {api_key}")
        super().__init__(shift=shift)
        self.api_key = api_key

    def step(self, action):
        try:
            return super().step(action)
        except RuntimeError as error:
            warnings.warn(f"reconnecting with {self.api_key}", stacklevel=1)
            raise ConnectionError(f"the session of {self.api_key} is unavailable") from error


@dataclass
class Account:
    user: str
    password: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    runner = CommandRunner(capsys, monkeypatch, tmp_path)
    runner.register_env("Authenticated-v0", AuthenticatedChain)
    return runner


def assert_no_credentials_in_files(directory):
    files = read_files(directory)
    assert files
    assert [name for name, content in files.items() if b"PLACEHOLDER" in content] == []


def format_traceback(error):
    return "".join(traceback.format_exception(error))


CREDENTIAL_KEYS = """api_key apiKey APIKEY token authToken HF_TOKEN password db_passwd pwd secret client_secret key
    credentials authorization X-Api-Key aws_secret_access_key openai_key passphrase api_key_2 token_prod auth pin"""


@pytest.mark.parametrize("key", CREDENTIAL_KEYS.split())
def test_random_secrets_are_redacted_at_any_nesting(key):
    rng = np.random.default_rng(list(key.encode()))
    nestings = [lambda inner: {"options": inner}, lambda inner: [1, inner], lambda inner: (inner,)]
    secret = "PLACEHOLDER" + "".join(rng.choice(list("aZ09-_/+=@:'\"\\ é\n"), 12))
    value = {key: secret}
    for index in rng.integers(3, size=rng.integers(4)):
        value = nestings[index](value)
    assert "PLACEHOLDER" not in str(format_env_args({"config": value}))
    assert "PLACEHOLDER" not in redact_text(f"{value} {json.dumps(value)} {secret}", find_secrets(value))


@pytest.mark.parametrize(
    "env_args",
    [
        {"password": 4711},
        {"pin": 4711},
        {"headers": {"Authorization": "Bearer abc4711"}},
        {"headers": [("X-Auth-Token", "abc4711")]},
        {"auth": ("reader", "abc4711")},
        {"command": ["simulator", "--password", "abc4711"]},
        {"url": "redis://:abc4711@cache.invalid"},
        {"url": "https://reader:a@b/4711@plant.invalid"},
        {"url": "https://plant.invalid/?unit=2&access_token=abc4711"},
        {"dsn": "host=plant.invalid password=abc4711"},
        {"config": '{"verify": true, "password": "abc 4711"}'},
        {"account": Account("reader", "abc4711")},
    ],
    ids=str,
)
def test_embedded_credentials_are_redacted(env_args):
    (pair,) = format_env_args(env_args)
    assert "4711" not in pair and REDACTED in pair
    assert "4711" not in redact_text(str(env_args), find_secrets(env_args))


def test_ordinary_arguments_are_kept():
    env_args = {"num_keys": 3, "key_position": (1, 2), "max_tokens": 5000, "has_key": True, "obs_key": "image"}
    env_args |= {"key_color": "red", "tokenizer": "bpe", "author": "me", "monkey": "X1Y2", "pin": 13, "secret": 3}
    env_args |= {"api_key": None, "password_file": "a.txt", "eos_token": "</s>", "secret_door": "left", "key": 12345}
    env_args |= {"url": "http://plant.invalid:8080/a@b?unit=2", "keys": ["red", "blue"], "desc": ["SF", "FG"]}
    assert redact_value(env_args) is env_args
    assert describe_value(env_args) == repr(env_args)


def test_commands_store_no_credentials_and_take_them_again(cli):
    with pytest.warns(UserWarning, match=f"reconnecting with {REDACTED}"):
        assert "PLACEHOLDER" not in cli.run_failing(f"{EXPLORE} {CREDENTIALS}", remaining_steps=150)
    assert_no_credentials_in_files("run")
    assert "--env-arg api_key=VALUE --env-arg database_url=VALUE" in cli.run_failing(f"{EXPLORE} --resume")
    cli.run_json(f"explore Authenticated-v0 --out run --resume {CREDENTIALS} --env-arg api_key={FAKE_KEY}-rotated")
    cli.run_json("fit run --out fitted")
    for command_line in ("evaluate fitted", "audit run", "explore Authenticated-v0 --start run --steps 450 --out more"):
        output = cli.run_failing(f"{command_line} --env-arg api_key={FAKE_KEY}")
        assert "database_url" in output and "api_key" not in output
    cli.run_json(f"explore Authenticated-v0 --start run --steps 450 --out more {CREDENTIALS}")
    for command in ("evaluate", "report"):
        assert cli.run_json(f"{command} more {CREDENTIALS} --episodes 3")["mean_return"] == 1
    assert_no_credentials_in_files(".")


def test_credentials_stored_by_earlier_release_are_used_and_not_copied(cli):
    cli.run_json(f"{EXPLORE} {CREDENTIALS}")
    stored = json.loads(Path("run/run.json").read_text())
    stored["env_args"] = ["shift=1", f"api_key={FAKE_KEY!r}", f"database_url={FAKE_URL}"]
    Path("run/run.json").write_text(json.dumps(stored))
    assert cli.run_json("report run --episodes 3")["mean_return"] == 1
    cli.run_json("explore Authenticated-v0 --out run --resume")
    cli.run_json("explore Authenticated-v0 --start run --steps 450 --out more")
    cli.run_json("fit run --out fitted")
    assert "PLACEHOLDER" not in cli.run_failing("evaluate run --env-arg shfit=1")
    assert "PLACEHOLDER" not in cli.run_failing(f"{EXPLORE} --resume --env-arg shift=2")
    Path("run/run.json").unlink()
    assert_no_credentials_in_files(".")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (f"{CREDENTIALS} --env-arg shfit=1", "shfit"),
        (f"{CREDENTIALS} --env-arg api_key=WRONG-PLACEHOLDER", "rejected"),
        (f"--env-arg api-key={FAKE_KEY}", "api-key"),
        (f"--env-arg api_key:{FAKE_KEY}", "api_key"),
        (f"--env-arg {FAKE_KEY}", "KEY=VALUE"),
        (f"--env-arg api_key {FAKE_KEY}", "extra argument"),
        (f"api_key={FAKE_KEY}", "extra argument"),
    ],
)
def test_errors_name_cause_without_credentials(cli, monkeypatch, options, cause):
    output = cli.run_failing(f"{EXPLORE} {options}")
    assert cause in output and "PLACEHOLDER" not in output
    monkeypatch.setenv("FLAMBE_RL_TRACEBACK", "1")
    with pytest.raises(Exception, match=cause) as caught:
        cli.run(f"{EXPLORE} {options}")
    assert "PLACEHOLDER" not in format_traceback(caught.value)


def test_scheduler_password_is_not_printed(cli, monkeypatch):
    def reject_address(address, **_):
        raise OSError(f"cannot connect to {address}")

    monkeypatch.setattr("distributed.Client", reject_address)
    assert f"reader:{REDACTED}@" in cli.run_failing(f"{EXPLORE} --scheduler {FAKE_URL}")


def test_library_redacts_registered_and_partial_arguments(cli):
    cli.register_env("Registered-v0", AuthenticatedChain, kwargs={**ENV_ARGS, "shfit": 1})
    for env in ("Registered-v0", partial(AuthenticatedChain, api_key="WRONG-PLACEHOLDER", database_url=FAKE_URL)):
        with pytest.raises((TypeError, PermissionError)) as caught:
            fl.explore(env, steps=10)
        assert REDACTED in str(caught.value) and "PLACEHOLDER" not in format_traceback(caught.value)


def test_worker_traceback_is_redacted(cli):
    class DisconnectingChain(AuthenticatedChain):
        def step(self, action):
            raise ConnectionError(f"the session of {self.api_key} is unavailable")

    cli.register_env("Disconnecting-v0", DisconnectingChain)
    with ThreadPoolExecutor(2) as executor, pytest.raises(ConnectionError) as caught:
        fl.explore("Disconnecting-v0", env_args=ENV_ARGS, steps=50, executor=executor)
    assert "in step" in str(caught.value.__cause__) and "PLACEHOLDER" not in format_traceback(caught.value)


def test_evaluate_audit_and_baselines_redact_errors(cli):
    model, env_args = fl.explore(FailingChain, steps=50), {**ENV_ARGS, "shfit": 1}
    for function in (partial(fl.evaluate, model.plan()), partial(fl.audit, model), partial(uniform, steps=10)):
        with pytest.raises(TypeError, match="shfit") as caught:
            function("Authenticated-v0", env_args=env_args)
        assert "PLACEHOLDER" not in format_traceback(caught.value)


def test_warnings_in_worker_processes_are_redacted(capfd, monkeypatch):
    def make_env(api_key):
        warnings.warn(f"process {os.getpid()} connects with {api_key}", stacklevel=1)
        return gym.make("FrozenLake-v1")

    monkeypatch.setitem(gym.registry, "Warning-v0", gym.envs.registration.EnvSpec("Warning-v0", make_env))
    with pytest.warns(UserWarning, match=REDACTED):
        fl.explore("Warning-v0", env_args={"api_key": FAKE_KEY}, horizon=5, steps=20, workers=2)
    stderr = capfd.readouterr().err
    assert f"connects with {REDACTED}" in stderr and "PLACEHOLDER" not in stderr


def test_exception_with_computed_message_is_replaced():
    class LoginError(Exception):
        def __str__(self):
            return f"rejected {FAKE_KEY}"

    with pytest.raises(RuntimeError, match="LoginError: rejected") as caught, redact_errors(None, ENV_ARGS):
        raise LoginError
    assert "PLACEHOLDER" not in format_traceback(caught.value)


@pytest.mark.filterwarnings("ignore:reconnecting")
def test_compare_distinguishes_credentials_without_storing_them(cli):
    command_line = f"compare Authenticated-v0 --env-arg database_url={FAKE_URL} --algorithms uniform --seeds 1"
    command_line += " --steps 16 --evaluation-episodes 2"
    results = [
        cli.run_json(f"{command_line} --sweep api_key={FAKE_KEY}-1,{FAKE_KEY}-{suffix} --out {directory}")
        for suffix, directory in ((2, "first"), (3, "first"), (2, "second"))
    ]
    assert [cell["reused"] for cell in results[1]["cells"]] == [True, False]
    assert len(results[0]["results"]) == 2 and "PLACEHOLDER" not in json.dumps(results)
    assert not {name for name in read_files("second") if "cell" in name} & set(read_files("first"))  # salted
    output = cli.run_failing(f"{command_line} --env-arg api_key={FAKE_KEY} --out failed", remaining_steps=10)
    assert "PLACEHOLDER" not in output and "Traceback" in Path("failed/results.json").read_text()
    for sweep in (f"api_key={FAKE_KEY},{FAKE_KEY}", f"api_key={FAKE_KEY},,", "api_key=A-PLACEHOLDER,B-PLACEHOLDER"):
        assert "PLACEHOLDER" not in cli.run_failing(f"{command_line} --sweep {sweep} --out invalid")
    assert_no_credentials_in_files(".")
