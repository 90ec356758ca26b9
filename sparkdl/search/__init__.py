"""A search of Params, solvers or nets: many short trials, and full ones for the best."""
