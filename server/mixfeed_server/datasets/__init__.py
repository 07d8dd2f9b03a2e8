"""Datasets: finding files, describing them once, and reading samples from them ever after."""
