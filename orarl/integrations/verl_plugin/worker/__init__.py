"""The worker's side: the fast paths and the objective on verl's model engine."""
