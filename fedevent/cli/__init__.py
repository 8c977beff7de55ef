"""The `fedevent` command. These modules import nothing heavy at module level."""
