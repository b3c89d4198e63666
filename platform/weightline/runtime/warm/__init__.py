"""Starts this machine's jobs as forks of a process that has already imported their libraries."""
