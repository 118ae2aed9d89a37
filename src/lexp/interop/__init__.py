"""Other tools' results, read into cells and written from them. One module knows each format."""
