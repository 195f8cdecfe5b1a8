"""The `report` command."""

import warnings
from typing import Annotated, Any

from typer import Option

import flambe_rl as fl
from flambe_rl.cli import output, parsing
from flambe_rl.cli.commands import (
    JsonOption,
    NumEnvsOption,
    RewardOption,
    RunArgument,
    RunEnvArgsOption,
    SeedOption,
    app,
    restore_env_options,
)
from flambe_rl.runs.directory import REPORT_FILE, RunDirectory
from flambe_rl.runs.env_args import format_env_args, parse_env_args, redact_pairs
from flambe_rl.validation import validate_integer

BASELINE_STEPS = 8000  # approximate step budget of the random policy, whose episodes tend to last the whole horizon
MIN_BASELINE_EPISODES = 10  # so that the baseline has a confidence interval at any horizon


@app.command()
def report(
    run: RunArgument,
    reward: RewardOption = None,
    episodes: Annotated[int, Option(metavar="N", help="Episodes for the achieved return. 0 uses no env.")] = 200,
    seed: SeedOption = 0,
    env_arg: RunEnvArgsOption = None,
    num_envs: NumEnvsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write RUN/report.html: whether the run worked, and what the model has learned."""
    with output.collect_result(as_json) as result:
        episodes, seed = validate_integer("episodes", episodes, 0), validate_integer("seed", seed, 0)
        directory = RunDirectory(run)
        reward_function = parsing.load_reward_function(reward)
        model, settings = directory.load_latest_model(), directory.read_settings()
        settings["env_args"] = redact_pairs(settings["env_args"])
        if overrides := format_env_args(parse_env_args(env_arg or [])):
            settings["evaluation env_args"] = overrides
        policy = model.plan(reward_function)
        evaluation = baseline = None
        missing_reason = "No episodes were run, since --episodes is 0."
        if episodes:
            try:
                baseline_episodes = min(episodes, max(BASELINE_STEPS // model.horizon, MIN_BASELINE_EPISODES))
                random_policy: Any = fl.report.RandomPolicy(model, seed)
                with restore_env_options(directory, env_arg, num_envs) as options:
                    evaluation = fl.evaluate(policy, episodes=episodes, seed=seed, reward=reward_function, **options)
                    baseline = fl.evaluate(
                        random_policy, episodes=baseline_episodes, seed=seed, reward=reward_function, **options
                    )
            except Exception as error:  # the report on the model is written even if the env fails
                missing_reason = f"The env could not be run: {' '.join(str(error).split()) or type(error).__name__}"
                warnings.warn(missing_reason, stacklevel=1)
        run_name = directory.path.resolve().name
        findings = fl.report.page(
            model,
            directory.path / REPORT_FILE,
            evaluation,
            baseline=baseline,
            predicted=policy.value,
            predicted_interval=policy.value_interval,
            missing=missing_reason,
            settings={**settings, "reward": reward or "the env's own"},
            title=f"{run_name}: {settings['env']}" if settings["env"] else run_name,
        )
        result.update(
            path=str(directory.path / REPORT_FILE),
            predicted_return=policy.value,
            predicted_interval=policy.value_interval,
            mean_return=evaluation and evaluation.mean_return,
            confidence_interval=evaluation.confidence_interval if evaluation and episodes > 1 else None,
            random_return=baseline and baseline.mean_return,
            trouble=[finding.topic.lower() for finding in findings if finding.status == "bad"],
            diagnostics=model.diagnostics,
        )
