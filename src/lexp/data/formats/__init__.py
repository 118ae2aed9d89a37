"""Read a file's rows, whatever its format and encoding. Every reader streams."""
