"""The bar that a launch shows on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vlplat.protocol.models import Progress
from vlplat.protocol.sizes import format_size


def on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def describe_progress(name: str, state: Progress) -> tuple[str, float]:
    """A line, and the share that is done."""
    if state.stage != "downloading":
        return f"{name}: {state.stage}", state.progress
    if not state.total_bytes:
        return f"{name}: waiting for another download of it", 0.0
    sizes = f"{format_size(state.downloaded_bytes)} of {format_size(state.total_bytes)}"
    return f"{name}: downloading {sizes}", state.downloaded_bytes / state.total_bytes


@contextmanager
def launch_bar(name: str) -> Iterator[Callable[[Progress], None]]:
    """Off a terminal it shows nothing."""
    if not on_terminal():
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
    )
    # The caller's own output stays where it was going, also from other threads and tasks.
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(name, total=1.0)

        def show(state: Progress) -> None:
            text, share = describe_progress(name, state)
            bar.update(task, description=text, completed=min(share, 0.999))  # a finished bar stops its clock

        yield show
