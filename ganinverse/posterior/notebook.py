"""How a posterior shows itself in a notebook."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from typing import Protocol

from torch import Tensor

from ..geometry import Layout
from .draws import FieldDraws

IMAGE_SIDE = 180
SHOWN_SETTINGS = ("sampler", "model", "noise")


class Verdict(Protocol):
    @property
    def verdict(self) -> str: ...
    @property
    def trusted(self) -> bool: ...
    @property
    def warnings(self) -> Sequence[str]: ...


def render_posterior(
    draws: FieldDraws, diagnostics: Verdict, layout: Layout, settings: Mapping[str, object]
) -> str:
    """The verdict, its warnings, a few facts and two small maps, with no pass over the draws."""
    warnings = "".join(f"<li>{escape(text)}</li>" for text in diagnostics.warnings)
    color = "#b2182b" if not diagnostics.trusted else "#b26a00" if warnings else "#1b7837"
    rows_by_name = {
        "draws": f"{draws.count:,} of shape {tuple(draws.mean.shape)}",
        "mean": _format_range(draws.mean),
        "std": _format_range(draws.std),
        **{name: str(settings[name]) for name in SHOWN_SETTINGS if name in settings},
    }
    rows = "".join(
        f'<tr><th>{name}</th><td style="text-align:left">{escape(text)}</td></tr>'
        for name, text in rows_by_name.items()
    )
    maps = (("mean", draws.mean, "viridis"), ("std", draws.std, "magma"))
    is_image = draws.mean.ndim == 2 and min(draws.mean.shape) > 1
    images = "".join(_render_image(*panel, layout) for panel in maps) if is_image else ""
    # Notebooks typeset text between dollar signs, unless one of these classes says not to.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" '
        f'style="border-left:0.4em solid {color};padding-left:1em">'
        f"<p><strong>{escape(diagnostics.verdict)}</strong></p>"
        f"{f'<ul>{warnings}</ul>' if warnings else ''}"
        '<div style="display:flex;flex-wrap:wrap;gap:1em;align-items:flex-start">'
        f"{images}<table>{rows}</table></div></div>"
    )


def _format_range(values: Tensor) -> str:
    return f"{values.min():.4g} to {values.max():.4g}"


def _render_image(name: str, values: Tensor, colormap: str, layout: Layout) -> str:
    from matplotlib.image import imsave

    left, right, bottom, top = layout.extent or (0, values.shape[1], 0, values.shape[0])
    zoom = IMAGE_SIDE / max(right - left, top - bottom)
    width, height = (max(round(zoom * side), 8) for side in (right - left, top - bottom))
    row_stride, column_stride = (1 + size // (2 * IMAGE_SIDE) for size in values.shape)
    buffer = io.BytesIO()
    imsave(
        buffer, values[::row_stride, ::column_stride].numpy(), cmap=colormap, origin=layout.origin
    )
    return (
        f'<div><img alt="Posterior {name}" '
        f'style="width:{width}px;height:{height}px;image-rendering:pixelated" '
        f'src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
        f"<br>{name}, dark to bright</div>"
    )
