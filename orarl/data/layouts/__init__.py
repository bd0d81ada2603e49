"""Public data sets as their authors lay them out, each read into the fields that `data.examples` knows."""
