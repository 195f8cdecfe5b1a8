"""Starting and resuming runs: their settings, directories and checkpoints."""
