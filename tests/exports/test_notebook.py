import base64
import io
import re

import numpy as np
import pytest
from matplotlib.image import imread

from ganinverse.geometry import Layout
from ganinverse.posterior.diagnostics import Diagnostics
from ganinverse.posterior.notebook import render_posterior


def render_without_draws(posterior):
    # Rendering must not regenerate the draws.
    posterior.draws.chunks = None
    return render_posterior(
        posterior.draws, posterior.diagnostics, posterior.layout, posterior.settings
    )


def test_warnings_and_settings_are_escaped(make_posterior):
    diagnostics = Diagnostics(failed_checks=("<b>odd</b>",))
    html = render_without_draws(
        make_posterior([1, 2], diagnostics=diagnostics, settings={"model": "<lambda>"})
    )
    assert html.index("do not rely") < html.index("&lt;b&gt;odd") < html.index("&lt;lambda&gt;")
    assert "<img" not in html


@pytest.mark.parametrize(("origin", "row"), [("upper", 0), ("lower", 2)])
def test_the_mean_is_drawn_with_the_layout_origin(make_posterior, origin, row):
    field = np.zeros((3, 5))
    field[0, 3] = 1
    mean, _ = re.findall(
        r'base64,([^"]+)', render_without_draws(make_posterior(field, Layout(origin)))
    )
    brightness = imread(io.BytesIO(base64.b64decode(mean))).sum(2)
    assert np.unravel_index(brightness.argmax(), (3, 5)) == (row, 3)
