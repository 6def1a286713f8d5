"""What stands beside training: a package or a module for each command."""
