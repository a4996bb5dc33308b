"""Many runs from one file: set-ups, grids, repeats and baselines."""
