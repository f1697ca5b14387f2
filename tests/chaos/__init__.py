"""The chaos run. docs/explanation/testing.md says what it does."""
