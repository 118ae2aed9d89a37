"""The command line: dispatch, Hydra composition and one module per subcommand."""
