"""The study's layers, and the code that checks, times, stores and draws them. Private."""
