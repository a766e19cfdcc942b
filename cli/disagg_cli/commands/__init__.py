"""One module for each subcommand, which exports it as `command`."""
