"""The one progress bar."""

from tqdm import tqdm


def progress(total: int | None, description: str, enabled: bool = True) -> tqdm:
    """A bar that appears only once the work has taken more than a moment, and clears when done."""
    return tqdm(total=total, desc=description, disable=not enabled, delay=2.0, leave=False)
