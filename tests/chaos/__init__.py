"""The chaos run. docs/recovery.md says what it does."""
