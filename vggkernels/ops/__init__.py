"""One file for each operation: its checks, its launch and its gradient rule."""
