"""From a Program's equations to statements over strided views."""
