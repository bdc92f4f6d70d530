"""pgdrain, through its public API and at its defaults."""
