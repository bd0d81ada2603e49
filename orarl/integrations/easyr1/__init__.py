"""OraRL and OPD on an unchanged EasyR1, whose package is also named `verl`."""
