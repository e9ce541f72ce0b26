"""Complex ops, in terms of real ones. `frontend.importing.splitting` applies them to a graph."""
