"""Results as text and as spreadsheets, and the rule for where they may be written."""
