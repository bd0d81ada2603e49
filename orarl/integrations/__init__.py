"""Everything that knows a trainer. Modules at this level import no host, so that every host can share them."""

import logging

logging.getLogger(__name__).setLevel(logging.INFO)  # verl shows only warnings; we log a few lines at the start
