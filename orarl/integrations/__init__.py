"""Everything that knows a trainer. Modules at this level import no host, so that every host can share them."""
