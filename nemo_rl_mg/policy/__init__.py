"""The Megatron worker, and the `Policy` handle over its ranks."""
