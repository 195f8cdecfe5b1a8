"""An env that fails on request, and functions that run the command in this process."""

import json
import math
from pathlib import Path

import gymnasium as gym
import pytest
from chain_envs import Chain

from flambe_rl.cli import main


class FailingChain(Chain):
    """Raises once all instances together have taken `FailingChain.remaining_steps` steps."""

    remaining_steps = math.inf

    def step(self, action):
        FailingChain.remaining_steps -= 1
        if FailingChain.remaining_steps < 0:
            raise RuntimeError("the simulator is unavailable")
        return super().step(action)


class CommandRunner:
    """Runs commands in a temporary working directory, with `FailingChain` registered as `Chain-v0`."""

    def __init__(self, capsys, monkeypatch, directory):
        self.capsys, self.monkeypatch = capsys, monkeypatch
        monkeypatch.chdir(directory)
        monkeypatch.setattr("flambe_rl.comparison.results.render_png", lambda *_: b"")
        self.register_env("Chain-v0", FailingChain)

    def register_env(self, env_id, entry_point, **options):
        self.monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, entry_point, **options))

    def run(self, command_line, *arguments, remaining_steps=math.inf):
        """The exit status, standard output and standard error."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FailingChain, "remaining_steps", remaining_steps)
            return main([*command_line.split(), *arguments]), *self.capsys.readouterr()

    def run_json(self, command_line):
        status, stdout, stderr = self.run(f"{command_line} --json")
        assert status == 0, stderr
        return json.loads(stdout)

    def run_failing(self, command_line, *arguments, **options):
        """All output of a command that must fail."""
        status, stdout, stderr = self.run(command_line, *arguments, **options)
        assert status != 0
        return stdout + stderr


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
