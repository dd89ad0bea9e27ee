"""What users get: the diagnosis put into words. Field names are the keys of the JSON."""
