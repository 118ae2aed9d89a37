"""The step: padding-free attention, lean layers, the head loss, recomputation, compiling and low precision."""
