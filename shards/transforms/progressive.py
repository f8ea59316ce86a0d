"""Progressive resizing: small inputs first, which are cheap, and the full size for the end of a run."""

from leafgrid.config import DataConfig

SIZE_STEP = 32
_SMALLEST = 96
FULL_SIZE_FROM = 0.8  # of the run


def get_input_size(config: DataConfig, done: float, size_step: int | None) -> int:
    """The side to train at when the share `done` of the run is over. Without `size_step` a model takes one size only.

    Sizes differ from `data.size` by multiples of `size_step`, and each smaller one lasts as long as the others.
    """
    if size_step is None or done >= FULL_SIZE_FROM:
        return config.size
    smaller = max(0, int(config.size - max(_SMALLEST, config.size * config.start_size)) // size_step)
    return config.size - size_step * (smaller - int(done / FULL_SIZE_FROM * smaller))
