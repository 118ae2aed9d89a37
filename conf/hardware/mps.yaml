# Apple silicon. Apple publishes no peak rate, so MFU is null.
kind: mps
