"""Progress bars."""

from torch import distributed
from tqdm import tqdm


def create_progress_bar(label: str, total: float, show: bool | None) -> tqdm:
    """A bar that appears once the work has taken a second. `None` shows it on terminals only."""
    is_other_rank = (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )
    return tqdm(
        desc=label,
        total=total,
        disable=True if is_other_rank else None if show is None else not show,
        delay=1,
        mininterval=0.5,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
    )
