"""A DataParallel call: the whole batch against the split one."""
