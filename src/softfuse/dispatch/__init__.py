"""How a call meets torch and reaches a backend. This package knows no particular operation."""
