"""From exchanges to histories and records. No SQL and no server."""
