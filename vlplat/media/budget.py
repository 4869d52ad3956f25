"""How many tokens an image may take."""

DEFAULT_IMAGE_TOKENS = 4096
LOW_DETAIL_TOKENS = 256


def image_limit(low_detail: bool, images: int, budget: int | None) -> int:
    """One image's limit. A request's `budget` is shared evenly among its images, and replaces the default."""
    limit = DEFAULT_IMAGE_TOKENS if budget is None else max(1, budget // images)
    return min(limit, LOW_DETAIL_TOKENS) if low_detail else limit
