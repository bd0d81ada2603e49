"""OraRL in verl. `entry` loads it, and the `patches.py` of each package lists what that package changes in verl."""
