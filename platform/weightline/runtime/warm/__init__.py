"""Starts this machine's jobs as forks of a process that has already imported their libraries.

So `sitecustomize` and `.pth` hooks run once in that process, and not in each job.
"""
