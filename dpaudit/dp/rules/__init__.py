"""Rules for a DataParallel call."""
