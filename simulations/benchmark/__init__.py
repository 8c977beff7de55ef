"""Measure the time, memory and accuracy of each interface and of the baselines."""
