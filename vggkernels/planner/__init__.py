"""The planner describes a call as a problem, lists its plans, models the cost of each, and chooses one.

It needs neither torch nor a GPU. registry.py lists the kernels, and plans.py has their interface. A kernel's plans
and cost lie in one module, or in one folder with a cost.py.
"""
