"""Changes, drops and deduplicates the rows of a corpus."""
