"""The performance model: for each kernel, the traffic at each level and the time that each resource needs."""
