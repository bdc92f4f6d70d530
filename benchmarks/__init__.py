"""pgdrain and its peers, measured side by side. See docs/performance.md for the method."""
