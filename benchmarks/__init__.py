"""Speed, compile-time and memory measurements of dynabackend against its peers."""
