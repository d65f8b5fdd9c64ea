"""Train the amortized sampler on synthetic discs, from a scan's maps to its hole fractions."""

import time

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

import ganinverse as gi

from .geometry import COARSE_RESOLUTION, make_scanner
from .maps import CHANNEL_COUNT, Reconstructor
from .phantoms import generate_phantoms
from .shapes import make_templates
from .simulation import simulate_sinograms

#: Narrow arcs are the hardest, so they get most of the pairs.
ARCS = (30, 30, 30, 30, 30, 35, 40, 45, 50, 60, 80, 180)
#: The maps of more pairs would exceed the size limit of an array.
MAX_PAIR_COUNT = 43_008
#: These keep the compact file under 4 MB. The maps leave the components little to add.
NETWORK_WIDTH = 40
COMPONENT_COUNT = 4


def train_sampler(minutes: float, seed: int) -> gi.AmortizedSampler:
    """Simulate for up to a quarter of `minutes`, and then train for `minutes`."""
    start_time = time.perf_counter()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    holes, maps = make_pairs(
        MAX_PAIR_COUNT, 15 * minutes, torch.Generator(device).manual_seed(seed)
    )
    print(
        f"Simulated {len(holes):,} scans in {time.perf_counter() - start_time:.0f} s.", flush=True
    )
    return gi.train_amortized(
        holes,
        measurements=maps,
        minutes=minutes,
        width=NETWORK_WIDTH,
        components=COMPONENT_COUNT,
        seed=seed,
    )


@torch.no_grad()
def make_pairs(max_count: int, timeout: float, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Holes and their maps on the CPU, in rounds over `ARCS`, up to `max_count` or `timeout` s."""
    device = rng.device
    batch_size = 512 if device.type == "cuda" else 8
    templates = make_templates(batch_size // 2, rng.initial_seed()).to(device)
    angles = {arc: torch.arange(-arc, arc + 1, device=device) / 2 for arc in ARCS}
    models = {arc: make_scanner(2 * COARSE_RESOLUTION, views) for arc, views in angles.items()}
    reconstructors = {arc: Reconstructor(views) for arc, views in angles.items()}
    all_holes = torch.empty(max_count, COARSE_RESOLUTION, COARSE_RESOLUTION, device="cpu")
    all_maps = torch.empty(
        max_count, CHANNEL_COUNT, COARSE_RESOLUTION, COARSE_RESOLUTION, device="cpu"
    )
    pair_count = 0
    deadline = time.perf_counter() + timeout
    while pair_count < max_count and (pair_count == 0 or time.perf_counter() < deadline):
        discs, holes = generate_phantoms(batch_size * len(ARCS), templates, rng)
        arc_batches = zip(ARCS, discs.split(batch_size), holes.split(batch_size), strict=True)
        maps = [
            reconstructors[arc](simulate_sinograms(*phantom_batch, models[arc], rng))[0]
            for arc, *phantom_batch in arc_batches
        ]
        # Validation takes contiguous blocks of pairs, and each block should have all arcs.
        order = torch.randperm(len(discs), generator=rng, device=device)[: max_count - pair_count]
        rows = slice(pair_count, pair_count + len(order))
        all_holes[rows] = avg_pool2d(holes, 2)[order]
        all_maps[rows] = torch.cat(maps)[order]
        pair_count = rows.stop
    return all_holes[:pair_count], all_maps[:pair_count]
