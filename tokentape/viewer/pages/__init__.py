"""The viewer's pages, each from its request to its template."""
