"""What each command does. `reproduce.cli` imports one only when it is called, to start fast."""
