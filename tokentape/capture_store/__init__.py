"""The journal, the SQL schema, and the way from one into the other."""
