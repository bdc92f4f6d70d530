"""The soak: real processes under real faults, checked against a ledger."""
