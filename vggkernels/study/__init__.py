"""The study of four VGG layers: the optimisation ladder, hardware counters, plots and the report."""
