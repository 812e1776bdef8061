"""What replicas tell each other through the database.

Each replica polls the controls. Having applied one, it drains its journal and acknowledges the
control's revision. So waiting for acknowledgements serves both a pause and a read that must see
the calls which other machines have answered.
"""
