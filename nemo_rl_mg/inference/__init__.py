"""The engines, the loop that drives each of them, and the driver's handle on them all, `pool.EnginePool`."""
