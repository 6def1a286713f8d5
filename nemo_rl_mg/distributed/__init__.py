"""Ray placement, groups of workers, and the transport of weights. It knows no model and no algorithm."""
