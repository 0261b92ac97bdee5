"""What the commands' `--plot` options share."""

from pathlib import Path
from typing import Any


def new_figure(path: Path, height: float) -> Any:
    """A figure, once it is known that it can be saved, since what it is to show may take long to work out."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("--plot needs matplotlib: install it, or samestep's 'plot' extra") from None
    figure = Figure(figsize=(8, height), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path} does not name a picture: end it in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no directory {path.parent} for the picture: make it first")
    return figure
