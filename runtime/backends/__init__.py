"""The inference back ends, behind one interface, and the choice among them."""
