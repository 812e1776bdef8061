"""What replicas tell each other through the database.

A control is a row with a revision, which each replica acknowledges in its own row once it has
applied it. A read must see the calls that other machines have answered, so it asks one replica of
each to drain its journal. PostgreSQL's notifications carry that, and wake replicas for controls.
Where they cannot be had, replicas poll, and the request to drain is a control too.
"""
