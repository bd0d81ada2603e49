"""The code that moves data in and out of a host, verl or EasyR1. No other package imports a host or Ray."""

import logging

logging.getLogger("orarl").setLevel(logging.INFO)  # verl shows only warnings, and orarl logs a few lines at the start
