"""The graph rewrite behind `vk.accelerate`."""
