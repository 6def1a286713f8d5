"""The only place that patches an upstream. tests/compat/test_compat.py fails when a patch is no longer needed."""
