"""Runs the user's agents, each episode in processes of its own. Only `episodes` is for the driver."""
