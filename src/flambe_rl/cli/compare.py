"""The `compare` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import flambe_rl as fl
from flambe_rl.cli import output, parsing
from flambe_rl.cli.commands import EnvArgsOption, EnvArgument, HorizonOption, JsonOption, app
from flambe_rl.comparison import ALGORITHM_NAMES, EVALUATION_EPISODES, SEEDS
from flambe_rl.runs.env_args import describe_malformed_pair, parse_env_args, parse_value
from flambe_rl.validation import validate_integer


def _parse_sweep(texts: list[str]) -> dict[str, list[Any]] | None:
    """KEY=V1,V2, with values as in --env-arg. Commas inside brackets or quotes belong to a value."""
    if not texts:
        return None
    if len(texts) > 1:
        raise ValueError("--sweep takes one env argument, and may be given only once")
    key, _, value_list = (part.strip() for part in texts[0].partition("="))
    values = parse_value(f"[{value_list}]")
    if not isinstance(values, list):
        values = [parse_value(item.strip()) for item in value_list.split(",") if item.strip()]
    if not (key.isidentifier() and all(item.strip() for item in value_list.split(","))):
        raise ValueError(f"--sweep takes KEY=V1,V2, as in horizon=5,10, but got {describe_malformed_pair(texts[0])}")
    return {key: values}


def _print_cell(cell: dict[str, Any], completed_count: int, cell_count: int) -> None:
    label = " ".join([cell["algorithm"], *(f"{key}={value}" for key, value in cell["sweep"].items())])
    outcome = f"return {cell['mean_return']:.4g}" if cell["status"] == "ok" else f"{cell['status']}: {cell['reason']}"
    print(
        f"{completed_count}/{cell_count} {label} seed {cell['seed']}: {outcome}{' (stored)' * cell['reused']}",
        file=sys.stderr,
    )


@app.command()
def compare(
    env: EnvArgument,
    out: Annotated[Path, Option(metavar="DIR", help="For the results. Cells that it holds are not run again.")],
    algorithms: Annotated[str, Option(metavar="A,B", help=f"Any of {', '.join(ALGORITHM_NAMES)}.")],
    seeds: Annotated[int, Option(metavar="N", help="Runs of each algorithm.")] = SEEDS,
    seed: Annotated[int, Option(metavar="S", help="The first seed.")] = 0,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=V1,V2", help="One env argument to vary, such as horizon=5,10.")
    ] = None,
    env_arg: EnvArgsOption = None,
    horizon: HorizonOption = None,
    episodes: Annotated[int | None, Option(metavar="N", help="A hard cap on each run's episodes.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="A hard cap on each run's env steps.")] = None,
    evaluation_episodes: Annotated[
        int, Option(metavar="N", help="Episodes that measure each policy's return.")
    ] = EVALUATION_EPISODES,
    workers: parsing.WorkersOption = None,
    scheduler: parsing.SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run several algorithms on ENV with the same budget.

    With neither --episodes nor --steps, each gets 100,000 steps. It prints a table, and writes results.json,
    results.csv and results.png into DIR. The exit status is 1 if an algorithm crashed.
    """
    with output.collect_result(as_json) as result, parsing.open_executor(scheduler, workers) as executor_options:
        comparison = fl.compare(
            parsing.prepare_env_id(env),
            algorithms,
            seeds=range(seed, seed + validate_integer("seeds", seeds, 1)),
            sweep=_parse_sweep(sweep or []),
            env_args=parse_env_args(env_arg or []),
            horizon=horizon,
            episodes=episodes,
            steps=steps,
            evaluation_episodes=evaluation_episodes,
            out=out,
            callback=_print_cell,
            **executor_options,
        )
        result.update(comparison.to_dict() if as_json else {})
    if not as_json:
        print(comparison)
    if failed_cells := comparison.failed:
        print(
            f"error: {len(failed_cells)} of the runs failed; see their tracebacks in {out / 'results.json'}",
            file=sys.stderr,
        )
        raise typer.Exit(1)
