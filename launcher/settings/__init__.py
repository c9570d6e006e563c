"""The settings: `groups` declares them, `fields` validates them, and `parse` reads them."""
