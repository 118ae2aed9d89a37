"""Model FLOPs against the hardware's peak rates."""


def seconds_at_peak(flops: float, in_fp8: float, peak: float | None, fp8_peak: float | None) -> float | None:
    """On one device. The rates are in TFLOP/s."""
    if not peak or (in_fp8 and not fp8_peak):
        return None
    return ((flops - in_fp8) / peak + in_fp8 / (fp8_peak or peak)) / 1e12


def utilisation(
    flops: float, in_fp8: float, seconds: float, peak: float | None, fp8_peak: float | None
) -> float | None:
    """MFU: the time that the FLOPs need at the peak rates, over the time taken."""
    needed = seconds_at_peak(flops, in_fp8, peak, fp8_peak)
    return None if needed is None else needed / seconds
