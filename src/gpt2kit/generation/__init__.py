"""Sampling, stopping and batching, written once for every engine and every interface."""
