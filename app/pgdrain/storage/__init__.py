"""Everything that speaks to PostgreSQL. Rows become typed values here."""
