"""From a folder or a hub name to a load plan, and from the plan to weights in place."""
