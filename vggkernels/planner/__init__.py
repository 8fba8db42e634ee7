"""From a call to a kernel: problem, candidate plans, modelled cost, choice. Needs neither torch nor a GPU."""
