"""Where examples come from: built-in sets, and the user's files, folders and code."""
