"""The public functions, and the session that collects their report."""
