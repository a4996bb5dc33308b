"""The commands. Each imports what it needs only once it runs, so that `--help` is quick."""
