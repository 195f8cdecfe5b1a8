"""The commands and their options."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import flambe_rl as fl
from flambe_rl.cli import output, parsing
from flambe_rl.credentials import redact_errors
from flambe_rl.runs import settings
from flambe_rl.runs.directory import RunDirectory
from flambe_rl.runs.env_args import get_env_id, parse_env_args, redact_pairs, restore_env_args
from flambe_rl.runs.export import export_transitions
from flambe_rl.runs.start import Start
from flambe_rl.runs.stored_names import PLANNERS
from flambe_rl.simulation.opening import open_simulator

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})

RunArgument = Annotated[Path, Argument(metavar="RUN", help="A directory that `explore` or `fit` wrote.")]
EnvArgument = Annotated[str, Argument(metavar="ENV", help="An id that gymnasium.make takes, or module:Id.")]
HorizonOption = Annotated[int | None, Option(metavar="H", help="Steps in an episode. By default, the env's limit.")]
SeedOption = Annotated[int, Option(metavar="S", help="The same seed gives the same result.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
EnvArgsOption = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="An argument for the env, such as horizon=25. Repeatable.")
]
RunEnvArgsOption = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Adds to or overrides the run's env arguments. Credentials must be given again."),
]
NumEnvsOption = Annotated[
    int | None,
    Option(metavar="N", help="The most env instances that exist at once. A stored run's value is the default."),
]
RankOption = Annotated[int | None, Option(metavar="D", help="The features' dimension. By default, learned.")]
StationaryOption = Annotated[
    bool | None, Option("--stationary/--no-stationary", help="One model for all steps. By default, the data decide.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace what the output path holds.")]
RewardOption = Annotated[
    str | None,
    Option(
        metavar="FILE.py:FUNCTION",
        help="A function of (obs, action, next_obs, step) that returns one number for each row of a batch. "
        "By default, the reward that the env returned.",
    ),
]


@contextmanager
def restore_env_options(
    directory: RunDirectory, pairs: list[str] | None, num_envs: int | None
) -> Iterator[dict[str, Any]]:
    """The run's `env`, `env_args` and `num_envs`, updated with the given options. Errors in the block are redacted."""
    stored_settings = directory.read_settings()
    if stored_settings["env"] is None:
        advice = "use the library's evaluate" if stored_settings.get("form") else "fit it with --env"
        raise ValueError(f"{directory.path} knows no env by its id and literal arguments; {advice}")
    env = parsing.prepare_env_id(stored_settings["env"])
    env_args = restore_env_args(stored_settings, parse_env_args(pairs or []))
    with redact_errors(env, env_args):
        yield {
            "env": env,
            "env_args": env_args,
            "num_envs": stored_settings.get("num_envs") if num_envs is None else num_envs,
        }


def _describe_run(directory: RunDirectory, model: fl.Model) -> dict[str, Any]:
    description = {"run": str(directory.path), "horizon": model.horizon, "rank": model.rank}
    return description | asdict(model.summary) | {"diagnostics": model.diagnostics}


def _describe_prediction(policy: fl.Policy) -> dict[str, Any]:
    return {"predicted_return": policy.value, "predicted_interval": policy.value_interval}


@contextmanager
def _print_interrupt_notes() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as error:  # which ends the command without a message
        print(*getattr(error, "__notes__", ()))
        raise


PlannerName = StrEnum("PlannerName", list(PLANNERS))  # type: ignore[misc]


@app.callback(invoke_without_command=True)
def show_overview(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Explore a Gymnasium env without rewards, learn a low rank model, then plan for any reward.

    \b
    flambe-rl explore FrozenLake-v1 --out lake
    flambe-rl evaluate lake
    """
    if version or context.invoked_subcommand is None:
        print(fl.__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def explore(
    env: EnvArgument,
    env_arg: EnvArgsOption = None,
    horizon: HorizonOption = None,
    episodes: Annotated[int | None, Option(metavar="N", help="A hard cap on episodes.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="A hard cap on env steps.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="The same seed gives the same model. By default, 0.")] = None,
    start: Annotated[
        Path | None,
        Option(metavar="RUN|DATA", help="A run to continue, with its env arguments and budget usage, or initial data."),
    ] = None,
    rank: RankOption = None,
    stationary: StationaryOption = None,
    planner: Annotated[PlannerName | None, Option(help="Algorithm 2, the default, or 3 of the paper.")] = None,
    num_envs: NumEnvsOption = None,
    step_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="The time after which a worker's env step counts as failed.")
    ] = None,
    workers: parsing.WorkersOption = None,
    scheduler: parsing.SchedulerOption = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run directory. By default, a new one in runs/.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out. Omitted options keep their values.")
    ] = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Explore ENV without its reward, and save the model.

    With neither --episodes nor --steps, it stops once each reachable state has had about 256 episodes for each
    action, or after 2,000,000 steps. If it is interrupted, --resume loses at most the round in progress.
    """
    with output.collect_result(as_json) as result:
        if resume and not out:
            raise ValueError("--resume needs the run's directory, as --out RUN")
        directory = RunDirectory(out) if out else RunDirectory.allocate_for_env(env)
        with (
            _print_interrupt_notes(),
            parsing.open_executor(scheduler, workers) as executor_options,
            output.open_progress_display(episodes, steps) as show_progress,
        ):
            model = fl.explore(
                parsing.prepare_env_id(env),
                env_args=parse_env_args(env_arg or []),
                horizon=horizon,
                episodes=episodes,
                steps=steps,
                seed=seed,
                start=start,
                rank=rank,
                stationary=stationary,
                planner=PLANNERS[planner] if planner else None,
                callback=show_progress,
                num_envs=num_envs,
                step_timeout=step_timeout,
                out=directory.path,
                resume=resume,
                overwrite=overwrite,
                **executor_options,
            )
        result.update(_describe_run(directory, model))
        if replayed_steps := sum(round_metrics["replayed_steps"] for round_metrics in directory.read_metrics()):
            result["replayed_steps"] = replayed_steps


@app.command()
def fit(
    data: Annotated[
        Path, Argument(metavar="DATA", help="An .npz file, a Minari data set's directory, or a run directory.")
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The run directory.")],
    env: Annotated[
        str | None,
        Option("--env", metavar="ENV", help="The data's env: for its spaces and horizon, and to evaluate in later."),
    ] = None,
    env_arg: EnvArgsOption = None,
    horizon: Annotated[
        int | None, Option(metavar="H", help="By default the run's, else the env's, else the longest episode's.")
    ] = None,
    seed: SeedOption = 0,
    rank: RankOption = None,
    stationary: StationaryOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Learn a model from logged transitions. Takes no env steps."""
    with output.collect_result(as_json) as result:
        directory = RunDirectory(out)
        env_args = parse_env_args(env_arg or [])
        directory.validate_writable(overwrite)
        start = Start.read(data, load_model=False)
        stored_settings = start.settings
        env = env or (get_env_id(start.settings) if env_args else None)
        horizon = stored_settings.get("horizon") if horizon is None else horizon
        if env:
            merged_args = start.get_env_args(env, env_args)
            with (
                redact_errors(env, merged_args),
                open_simulator(parsing.prepare_env_id(env), merged_args, 1) as simulator,
            ):
                codec = simulator.codec
                horizon = simulator.step_limit if horizon is None else horizon
            transitions = start.load_transitions(codec)
            env_settings = settings.describe_env(env, merged_args)
            start.warn_if_env_differs(env, merged_args)
        elif env_args:
            raise ValueError("--env-arg needs --env, since the data name no env")
        else:
            transitions = start.load_transitions()
            env_settings = {
                "env": stored_settings.get("env"),
                "env_args": redact_pairs(stored_settings.get("env_args", [])),
            }
            env_settings |= {"form": stored_settings["form"]} if "form" in stored_settings else {}
        with directory.lock_for_writing():
            directory.validate_writable(overwrite)
            model = fl.fit(transitions, horizon=horizon, seed=seed, rank=rank, stationary=stationary)
            options = {"horizon": horizon, "seed": seed, "rank": rank, "stationary": stationary}
            options["num_envs"] = stored_settings.get("num_envs")
            directory.commit_run(
                model, {**env_settings, **options, **settings.describe_platform()}, [], is_replacing=directory.has_run
            )
        with warnings.catch_warnings():  # a log without rewards is valid input
            warnings.filterwarnings("ignore", "the reward is .* everywhere")
            result.update(_describe_run(directory, model) | _describe_prediction(model.plan()))


@app.command()
def export(
    run: RunArgument,
    to: Annotated[Path, Argument(metavar="TO", help="FILE.npz, or a directory with no suffix for a Minari data set.")],
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a run's transitions in another format."""
    with output.collect_result(as_json) as result:
        transitions = RunDirectory(run).load_transitions()
        export_transitions(transitions, to, overwrite)
        result.update(path=str(to), transitions=len(transitions))


@app.command()
def plan(run: RunArgument, reward: RewardOption = None, as_json: JsonOption = False) -> None:
    """Print the predicted return and its 95% interval. Uses no env."""
    with output.collect_result(as_json) as result:
        model = RunDirectory(run).load_model()
        policy = model.plan(parsing.load_reward_function(reward))
        result.update(_describe_prediction(policy), diagnostics=model.diagnostics)


@app.command()
def evaluate(
    run: RunArgument,
    reward: RewardOption = None,
    episodes: Annotated[int, Option(metavar="N", help="Episodes to average over.")] = 1000,
    seed: SeedOption = 0,
    env_arg: RunEnvArgsOption = None,
    num_envs: NumEnvsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plan in the model, then measure the return in the run's env."""
    with output.collect_result(as_json) as result:
        directory = RunDirectory(run)
        reward_function = parsing.load_reward_function(reward)
        model = directory.load_model()
        policy = model.plan(reward_function)
        with restore_env_options(directory, env_arg, num_envs) as options:
            evaluation = fl.evaluate(policy, **options, episodes=episodes, seed=seed, reward=reward_function)
        result.update(
            mean_return=evaluation.mean_return,
            confidence_interval=evaluation.confidence_interval if episodes > 1 else None,
            **_describe_prediction(policy),
            unfinished=evaluation.unfinished,
            episodes=episodes,
            returns=evaluation.returns.tolist(),
            diagnostics=model.diagnostics,
        )


@app.command()
def audit(
    run: RunArgument,
    episodes: Annotated[int, Option(metavar="N", help="Episodes for each audited step.")] = 600,
    tolerance: Annotated[float, Option(metavar="E", help="Flag errors that are clearly above this.")] = 0.03,
    seed: SeedOption = 0,
    env_arg: RunEnvArgsOption = None,
    num_envs: NumEnvsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Look for the model's errors in the run's env, with new policies.

    For each step it shows the predicted and the achieved probability of reaching a latent, and an estimate of the
    backup error there, with 95% intervals that hold jointly. Finding nothing is no proof.
    """
    with output.collect_result(as_json) as result:
        directory = RunDirectory(run)
        model = directory.load_model()
        with restore_env_options(directory, env_arg, num_envs) as options:
            audit_result = fl.audit(model, **options, episodes=episodes, tolerance=tolerance, seed=seed)
        result.update(asdict(audit_result), flagged=audit_result.flagged, verdict=audit_result.verdict)
        result["steps"] = output.Table(result["steps"])
