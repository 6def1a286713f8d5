"""The only place that patches an upstream package. tests/unit/test_compat.py fails when a patch is no longer needed."""
