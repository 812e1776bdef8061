"""`tokentape verify`: having an engine score stored tokens again."""
