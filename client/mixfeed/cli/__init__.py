"""The `mixfeed` command."""
