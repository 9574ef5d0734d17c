"""Refuse a request that would not fit, before anything is allocated for it."""

#: In bytes.
MEMORY_LIMIT = 4e9


class MemoryLimitError(MemoryError, ValueError):
    """Raised before anything is allocated."""


def require_memory(needed: float, limit: float, request: str, remedy: str) -> None:
    if not needed <= limit:
        raise MemoryLimitError(
            f"{request} would take about {needed / 1e9:.3g} GB, over the memory limit of "
            f"{limit / 1e9:.3g} GB. {remedy}, or raise `memory_limit` (in bytes)."
        )
