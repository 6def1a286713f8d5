"""A run's memory, worked out from the modules that Megatron builds for its model. It reads no weight."""
