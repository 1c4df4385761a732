"""What people see: plots, reports, widgets, the command line and the pytest plugin. No numerics."""
