"""Actor classes, handles and pools."""
