"""Selection of sensors or views."""
