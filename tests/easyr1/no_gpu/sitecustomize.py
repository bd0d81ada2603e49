"""Python runs this in every process that has this folder on its path, Ray's workers among them."""

import wrapt

wrapt.register_post_import_hook("cuda_stand_in:install", "verl")
wrapt.register_post_import_hook("update_spy:install", "verl.workers.actor.dp_actor")
