"""Format sizes, counts, durations and dates for display."""

from datetime import UTC, datetime


def show_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{show_number(size / scale)} {unit}"
    return f"{size:.0f} B"


def show_count(count: float) -> str:
    for unit, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return show_number(count / scale) + unit
    return f"{count:.0f}"


def show_flops(flops: float) -> str:
    power = min(len(prefixes := " kMGTPEZ") - 1, (len(f"{flops:.0f}") - 1) // 3)
    return f"{show_number(flops / 1000**power)} {prefixes[power]}".strip()


def show_number(value: float) -> str:
    """Format with three significant digits, or all the digits before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def show_date(timestamp: float) -> str:
    """In local time, to the minute."""
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


def iso_date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
