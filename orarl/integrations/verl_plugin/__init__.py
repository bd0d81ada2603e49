"""OraRL in verl. `entry` loads it; `patches` lists all that it changes."""
