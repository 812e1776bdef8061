"""`--preserve-history`: sending an engine the ids that it sampled, in place of their rendering."""
