"""Device code. Nothing here knows about Trio, contexts or where the caller's data lives."""
