"""The write-up: its tables, verdicts and pictures, all derived from the stored measurements."""
