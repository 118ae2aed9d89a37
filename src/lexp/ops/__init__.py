"""The forward pass: padding-free attention, the chunked head loss, and their plain twins."""
