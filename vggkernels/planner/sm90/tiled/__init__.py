"""The plans and the cost of the tiled kernel."""
