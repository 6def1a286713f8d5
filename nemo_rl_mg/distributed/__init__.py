"""Ray placement, and typed handles on groups of workers. It knows no model and no algorithm."""
