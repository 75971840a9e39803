"""The look of every plot, and a plot as an image that a page can carry inside itself."""

import base64
import io
import sys
from collections.abc import Callable
from typing import Any

from ...runtime.errors import HdccError

try:
    from matplotlib import style, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise HdccError(
        f"the HTML report needs matplotlib. Run: {sys.executable} -m pip install matplotlib"
    ) from error

__all__ = ["FAINT", "INK", "Axes", "picture", "ticker"]

INK, FAINT, RULE = "#1b2230", "#5b6577", "#e4e8ef"
STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, in whatever script
    "svg.hashsalt": "hdcc",  # the same report gives the same bytes
    "text.parse_math": False,
    "font.sans-serif": ["Inter", "Helvetica Neue", "Segoe UI", "Roboto", "DejaVu Sans"],
    "font.size": 12.5,
    "text.color": INK,
    "axes.labelcolor": FAINT,
    "axes.edgecolor": "#c3cad6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": "#c3cad6",
    "ytick.color": "#c3cad6",
    "xtick.labelcolor": FAINT,
    "ytick.labelcolor": FAINT,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
}


def picture(draw: Callable[[Axes], None], width: int, height: int) -> str:
    """A data address of what `draw` draws, at a size in CSS pixels. It is an image rather than
    markup, so nothing in it can act on the page. The caller's matplotlib settings do not count.
    """
    with style.context(STYLE, after_reset=True):
        figure = Figure((width / 72, height / 72), layout="constrained")
        draw(figure.add_subplot())
        image = io.BytesIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(image, format="svg", metadata=blank, transparent=True)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
