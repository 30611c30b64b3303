"""Tunes each stage of each model in turn, in this process, behind a progress bar."""

import torch
from rich import progress
from rich.console import Console

from dovetail_kernels.backends import interpreting, new_kernels
from dovetail_kernels.interface.tuning import Tuning, TuningCase, TuningError, TuningResult
from dovetail_serve.cli.tuning.gains import show_gains
from dovetail_serve.settings import Settings

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

Results = dict[TuningCase, TuningResult]


def tune_models(settings: Settings, force: bool) -> bool:
    """Print the gains, and return whether the run came to its end."""
    models = _models_to_tune(settings)
    tuning = _tuning_without_a_model(models[0])
    tuning.check_writable()

    results: Results = {}
    finished = True
    try:
        for each in models:
            for stage in range(each.stages):
                _tune_stage(each, stage, force, results)
    except KeyboardInterrupt:
        finished = False
    show_gains(results)
    print(f"The tiles of later starts are {tuning.describe_table()}.")
    if not finished:
        console.print("Interrupted. What is done is stored, and the next run goes on from there.")
    return finished


def _models_to_tune(settings: Settings) -> list[Settings]:
    """Those that run on a GPU. With none, this fails before any file is fetched."""
    try:
        interpreted = interpreting()
    except ValueError as error:
        raise TuningError(str(error)) from None
    if interpreted:
        console.print("This is a rehearsal in Triton's interpreter, whose times mean nothing.")
        return settings.each_model()
    nothing_to_tune = "The CPU's kernels have nothing to tune."
    if not torch.cuda.is_available():
        raise TuningError(f"torch {torch.__version__} finds no GPU. {nothing_to_tune}")
    if on_gpu := [each for each in settings.each_model() if each.device != "cpu"]:
        return on_gpu
    raise TuningError(f"The device is cpu. {nothing_to_tune}")


def _tuning_without_a_model(settings: Settings) -> Tuning:
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    tuning = new_kernels(device, threads=1, tuning_dir=settings.tuning_dir).tuning
    assert tuning is not None
    return tuning


def _tune_stage(settings: Settings, stage: int, force: bool, results: Results) -> None:
    """Add each result as it comes. A case that `results` has already is not timed twice."""
    from dovetail_engine.tuning import load_tuning  # It imports transformers, which takes a while.

    part = f", stage {stage + 1} of {settings.stages}" if settings.stages > 1 else ""
    console.print(f"Loading {settings.model}{part}. The first start compiles the kernels.")
    tuning = load_tuning(settings.model, settings.engine_options(), stage)
    cases = [case for case in tuning.cases() if case not in results]
    if not force:
        results |= {case: stored for case in cases if (stored := tuning.stored_result(case))}
    pending = [case for case in cases if case not in results]
    if earlier := len(cases) - len(pending):
        console.print(f"{earlier} of {len(cases)} cases are stored. --force times them again.")
    if pending:
        _time_cases(tuning, pending, results)


def _time_cases(tuning: Tuning, cases: list[TuningCase], results: Results) -> None:
    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    ]
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        counter = bar.add_task("", total=len(cases))
        for number, case in enumerate(cases, start=1):
            description = f"{case.problem}, {case.rows} row{'s' * (case.rows > 1)}"
            bar.update(counter, description=description)
            if not console.is_terminal:
                console.print(f"{number}/{len(cases)} {description}")
            try:
                results[case] = tuning.tune(case)
            except torch.OutOfMemoryError:
                console.print(f"Skipped {description}: the GPU has too little free memory.")
            bar.advance(counter)
