"""The driver's side: subclasses of verl's two trainers, which move rows to and from `orarl.training`."""
