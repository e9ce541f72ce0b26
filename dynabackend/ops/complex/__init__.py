"""Complex ops, in terms of real ones. `importing.splitting` applies them to a graph."""
