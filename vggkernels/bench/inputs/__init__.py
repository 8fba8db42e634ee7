"""What users give: flags, tables of layers, and machine files."""
